//! The safe API on a GPU's memory, and what each kind of memory is taken for.

use rstest::rstest;
use rucx_test::cuda::{self, Kind, Memory};
use rucx_test::{assert_says, pattern};
use ucp::{
    AtomicOp, Config, Context, GatherList, MapOptions, MemoryType, Protocol, Region, Status, Tag, Vectored,
    Worker,
};

fn context(tls: &str) -> Context {
    cuda::start();
    Context::builder().config(Config::default().with("TLS", tls).unwrap()).build().unwrap()
}

fn on_gpu(context: &Context, bytes: &[u8]) -> Region {
    let region = context.allocate(bytes.len(), MapOptions::new().gpu(0)).unwrap();
    assert!(contents(&region).iter().all(|&byte| byte == 0));
    region.write(0, bytes).unwrap();
    region
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0xee; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

#[rstest]
#[case(Kind::Host, MemoryType::Host)]
#[case(Kind::Pinned, MemoryType::Host)]
#[case(Kind::Device, MemoryType::Cuda)]
#[case(Kind::Mapped, MemoryType::Cuda)]
#[case(Kind::Managed, MemoryType::CudaManaged)]
#[case(Kind::Pooled, MemoryType::CudaManaged)]
fn each_kind_of_memory_has_the_type_that_ucx_gives_it(#[case] kind: Kind, #[case] expected: MemoryType) {
    let (context, memory) = (context("self,cuda"), Memory::of(kind, &pattern::bytes(1, 100_000)));
    let inside = memory.span().slice(1000, 500);
    let located = context.locate(&[inside], None).unwrap();
    assert_eq!(located.map_or(MemoryType::Host, |it| it.memory_type()), expected);
    assert!(context.locate(&[inside], Some(MemoryType::Host)).unwrap().is_none());
    // SAFETY: the region is dropped first.
    let region = unsafe { context.map_raw(inside, MapOptions::new()) }.unwrap();
    assert_eq!((region.memory_type(), contents(&region)), (expected, memory.read()[1000..1500].to_vec()));
}

#[test]
fn without_cuda_in_the_settings_device_memory_is_refused_and_managed_memory_is_the_hosts() {
    let context = context("self");
    assert_eq!(context.memory_types(), [MemoryType::Host]);
    let error = context.locate(&[Memory::new(Kind::Device, 8).span()], None).unwrap_err();
    assert_says(&error, &["left out by UCX_TLS=self"]);
    assert_says(&context.allocate(8, MapOptions::new().gpu(0)).unwrap_err(), &["left out by UCX_TLS=self"]);
    assert!(context.locate(&[Memory::new(Kind::Managed, 8).span()], None).unwrap().is_none());
}

#[rstest]
fn regions_their_slices_and_lists_of_those_are_buffers(#[values(10, 3 << 20)] len: usize) {
    let context = context("self,cuda");
    let (worker, bytes) = (Worker::new(&context).unwrap(), pattern::bytes(1, len));
    let endpoint = worker.connect(worker.address().unwrap()).unwrap();
    let (from, to) = (on_gpu(&context, &bytes), on_gpu(&context, &vec![0; len + 4]));

    let receive = worker.receive(Tag(1), to.slice(4..).unwrap());
    endpoint.send_blocking(Tag(1), &from).unwrap();
    receive.wait().unwrap();
    assert_eq!(contents(&to), [&[0; 4], &bytes[..]].concat());
    assert_eq!(endpoint.info().unwrap().counters.sent_by(Protocol::CudaIpc).messages, u64::from(len > 10));

    let host = context.map(b"host".to_vec(), MapOptions::new()).unwrap();
    let parts =
        Vectored::new(vec![host.slice(..).unwrap(), from.slice(5..).unwrap(), from.slice(..5).unwrap()]);
    let receive = worker.receive(Tag(2), vec![0; len + 4]);
    endpoint.send(Tag(2), parts).wait().unwrap();
    assert_eq!(receive.wait().unwrap().bytes(), [b"host", &bytes[5..], &bytes[..5]].concat());

    let key = endpoint.unpack_key(&to.pack_key().unwrap()).unwrap();
    assert_eq!(key.memory_type(), MemoryType::Cuda);
    endpoint.put_blocking(&key, 0, &from).unwrap();
    endpoint.flush().wait().unwrap();
    assert_eq!(contents(&to)[..len], bytes);
}

#[rstest]
fn a_receive_that_is_dropped_unread_gives_its_message_back(#[values(10, 3 << 20)] len: usize) {
    let context = context("self,cuda");
    let (worker, bytes) = (Worker::new(&context).unwrap(), pattern::bytes(1, len));
    let endpoint = worker.connect(worker.address().unwrap()).unwrap();
    let dropped = worker.receive(Tag(1), on_gpu(&context, &vec![0; len]));
    endpoint.send_sync(Tag(1), on_gpu(&context, &bytes)).wait().unwrap();
    drop(dropped);
    assert_eq!(worker.receive(Tag(1), vec![0; len]).wait().unwrap().bytes(), bytes);

    let partly_filled = endpoint.stream_receive_exact(on_gpu(&context, &vec![0; len + 1]));
    endpoint.stream_send_blocking(&bytes).unwrap();
    endpoint.flush().wait().unwrap();
    worker.progress();
    drop(partly_filled);
    // This one is full at once, and is dropped while its copy is in flight.
    drop(endpoint.stream_receive_exact(on_gpu(&context, &vec![0; len / 2])));
    assert_eq!(endpoint.stream_receive_exact(vec![0; len]).wait().unwrap().bytes(), bytes);
}

#[test]
fn what_would_need_the_cpu_to_touch_a_gpus_memory_is_refused() {
    let context = context("self,cuda");
    let (worker, region) = (Worker::new(&context).unwrap(), on_gpu(&context, &[0; 8]));
    let endpoint = worker.connect(worker.address().unwrap()).unwrap();
    let key = endpoint.unpack_key(&region.pack_key().unwrap()).unwrap();
    let errors = [
        endpoint.atomic(&key, 0, AtomicOp::Add(1_u64)).wait().unwrap_err(),
        region.atomic(0, AtomicOp::Add(1_u64)).unwrap_err(),
        region.load(0).unwrap_err(),
        GatherList::new(vec![region.clone()].into()).push(0, 0, 8).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.status(), Status::Unsupported);
        assert_says(&error, &["GPU's memory"]);
    }
    assert!(key.mapped().is_none());
    assert_says(&context.allocate(8, MapOptions::new().gpu(99)).unwrap_err(), &["there is no GPU 99"]);
    let memory = Memory::new(Kind::Device, 1 << 20);
    // SAFETY: it is refused.
    let past_the_end =
        unsafe { context.map_raw(ucp::Span::new(memory.span().as_ptr(), 1 << 30), MapOptions::new()) };
    assert_says(&past_the_end.unwrap_err(), &["past the end of their CUDA buffer"]);
}
