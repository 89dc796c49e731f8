//! A process pays for the driver only once it has loaded that itself, however late.

use rstest::rstest;
use rucx_test::cuda::{self, Kind, Memory};
use rucx_test::{Channel, Child, assert_says};
use ucp::raw::{Span, may_have_device_memory};
use ucp::{Context, MapOptions, MemoryType, Status};

use crate::rig::Way;

fn context() -> Context {
    Context::builder().config(Way::Tcp.config()).build().unwrap()
}

fn with_driver_installed<A: rucx_test::Wire>(
    settings: &[(&str, &str)],
    argument: A,
    body: fn(A, &mut Channel),
) {
    let folder = cuda::install_double(env!("CARGO_TARGET_TMPDIR"));
    Child::spawn_with(
        |it| _ = it.env("LD_LIBRARY_PATH", folder).envs(settings.iter().copied()),
        argument,
        body,
    )
    .join();
}

#[test]
fn an_installed_driver_is_not_loaded_and_is_noticed_as_soon_as_the_application_loads_it() {
    with_driver_installed(&[], (), |(), _| {
        let (context, on_host) = (context(), [Span::of(&[0; 8])]);
        assert_eq!(context.memory_types(), MemoryType::ALL);
        assert!(!may_have_device_memory());

        // SAFETY: the C library's own parts have no initialisers of note.
        let other = unsafe { libloading::Library::new("libanl.so.1") }.unwrap();
        assert!(context.locate(&on_host, None).unwrap().is_none() && !may_have_device_memory());
        drop(other);
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));

        assert_eq!(cuda::count("cuInit"), 0);
        assert!(may_have_device_memory() && context.locate(&on_host, None).unwrap().is_none());
        assert_eq!(cuda::count("cuInit"), 0);
        cuda::start();
        assert!(context.locate(&[Memory::new(Kind::Device, 8).span()], None).unwrap().is_some());
    });
}

fn is_refused_because(why: &str) {
    let context = context();
    let errors = [
        context.allocate(8, MapOptions::new().gpu(0)).unwrap_err(),
        context.locate(&[Span::of(&[0; 8])], Some(MemoryType::Cuda)).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.status(), Status::Unsupported);
        assert_says(&error, &[why]);
    }
    assert_eq!(context.memory_types(), [MemoryType::Host]);
    assert!(context.locate(&[Span::of(&[0; 8])], None).unwrap().is_none());
}

#[rstest]
#[case(("CUDA_VISIBLE_DEVICES", ""), "finds no GPU")]
#[case(("CUDA_DOUBLE_FAIL", "cuInit=803"), "cuInit failed with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH")]
fn with_a_driver_that_is_of_no_use_the_error_says_why(#[case] setting: (&str, &str), #[case] why: &str) {
    with_driver_installed(&[setting], why.to_owned(), |why, _| is_refused_because(&why));
}

#[test]
fn with_no_driver_the_error_says_so() {
    // The linker gives up at a file of that name that is no library, so this holds on a host with a GPU too.
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("no-cuda");
    std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(folder.join("libcuda.so.1"), "")).unwrap();
    let body = |(), _: &mut Channel| {
        is_refused_because("the CUDA driver is not installed");
        assert!(!may_have_device_memory());
    };
    Child::spawn_with(|it| _ = it.env("LD_LIBRARY_PATH", folder), (), body).join();
}

#[test]
fn memory_is_allocated_in_the_context_that_is_in_use_and_none_is_made_for_it() {
    with_driver_installed(&[], (), |(), _| {
        let (context, options) = (context(), MapOptions::new().memory_type(MemoryType::CudaManaged));
        assert_says(&context.allocate(8, options).unwrap_err(), &["no CUDA context"]);
        std::thread::spawn(cuda::start).join().unwrap();
        assert_eq!(context.allocate(8, options).unwrap().memory_type(), MemoryType::CudaManaged);
        assert_eq!(["contexts", "buffers"].map(cuda::count), [1, 0]);
    });
}
