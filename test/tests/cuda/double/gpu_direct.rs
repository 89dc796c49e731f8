//! GPUDirect RDMA on the fake of verbs: by dma-buf, then by peer memory, then staged.

use std::os::fd::{FromRawFd, OwnedFd};

use rstest::rstest;
use rucx_test::cuda::Kind::*;
use rucx_test::cuda::{self, count};
use rucx_test::{Child, pattern, wait};
use ucp::raw::{Posted, Span};
use ucp::{Access, Context, MapOptions, Status};
use uct::ib::fake::{Card, Fabric, GpuDirect, Region};

use super::NOT_SUPPORTED;
use crate::rig::{Buffer, Node, Way, alone};

const LEN: usize = 2 << 20;

/// What the kernel module does: it finds a GPU's pages with no help from the process.
fn peer_memory(span: Span) -> Option<(OwnedFd, usize)> {
    cuda::start();
    let (page, mut fd) = (rustix::param::page_size(), 0);
    let offset = span.address() % page;
    // SAFETY: that is the function's type, and the descriptor that it writes is then ours.
    unsafe {
        let export: extern "C" fn(*mut i32, usize, usize, u32, u64) -> u32 =
            cuda::function("cuMemGetHandleForAddressRange");
        let code =
            export(&raw mut fd, span.address() - offset, (offset + span.len()).next_multiple_of(page), 1, 0);
        (code == 0).then(|| (OwnedFd::from_raw_fd(fd), offset))
    }
}

struct Hosts {
    a: Node,
    b: Node,
    fabric: Fabric,
}

impl Hosts {
    fn new(has_dma_buf: bool, has_module: bool, settings: &[(&str, &str)]) -> Self {
        cuda::start();
        let fabric = Fabric::new();
        let [mut a, mut b] = [("a", 1), ("b", 2)].map(|(name, lid)| {
            let mut card = Card::infiniband(name, lid);
            (card.dma_buf, card.peer_memory) = (has_dma_buf, has_module.then_some(peer_memory as _));
            let config =
                settings.iter().fold(Way::Rc.config(), |config, it| config.with(it.0, it.1).unwrap());
            let domains = fabric.host(&[card], &config.transports.ib).unwrap();
            Node::new(Context::builder().config(config).domains(domains).build().unwrap())
        });
        a.connect(&b.address());
        b.connect(&a.address());
        Self { a, b, fabric }
    }

    fn wait(&mut self, of_a: Result<Posted, Status>, of_b: Option<Result<Posted, Status>>) {
        let Self { a, b, .. } = self;
        wait::get("the operations", || {
            _ = (a.turn(), b.turn());
            Some(a.outcome(of_a)?.and(of_b.map_or(Some(Ok(())), |posted| b.outcome(posted))?))
        })
        .unwrap();
        assert_eq!(self.fabric.violations(), [""; 0]);
    }

    fn send(&mut self, data: &Buffer, room: &Buffer) {
        let (send, receive) = (self.a.post_send(data), self.b.post_receive(room));
        self.wait(send, Some(receive));
        assert!(data.read() == room.read());
    }

    fn on_gpu(&self) -> Vec<Region> {
        self.fabric.regions().into_iter().filter(|region| region.gpu_direct.is_some()).collect()
    }

    fn registrations(&self) -> u64 {
        [&self.a, &self.b]
            .iter()
            .flat_map(|node| node.context.domains())
            .map(|it| it.1.registrations + it.1.failures)
            .sum()
    }
}

#[rstest]
fn a_card_moves_a_gpus_bytes_by_the_first_way_that_it_has(
    #[values(true, false)] has_dma_buf: bool,
    #[values(true, false)] has_module: bool,
    #[values("get_zcopy", "put_zcopy")] scheme: &str,
) {
    Child::spawn((has_dma_buf, has_module, scheme.to_owned()), |(has_dma_buf, has_module, scheme), _| {
        let mut hosts = Hosts::new(has_dma_buf, has_module, &[("RNDV_SCHEME", &scheme)]);
        let way = has_dma_buf.then_some(GpuDirect::DmaBuf).or(has_module.then_some(GpuDirect::PeerMemory));
        let (data, room) = (hosts.a.pattern(&[Device], 1, LEN), hosts.b.room(&[Device], LEN));
        hosts.send(&data, &room);

        let region = hosts.b.map(&room, MapOptions::new());
        let key = hosts.a.unpack(&region.pack_key().unwrap());
        // The short ones would be inline, were they the host's.
        for len in [1, 40, LEN] {
            let (data, back) = (hosts.a.pattern(&[Device], len as u64, len), hosts.a.room(&[Device], len));
            let put = hosts.a.post(|engine, to| engine.put(to, &key, 0, data.source(), 0));
            hosts.a.engine().fence();
            let get = hosts.a.post(|engine, to| engine.get(to, &key, 0, back.sink(), 0));
            [put, get].into_iter().for_each(|posted| hosts.wait(posted, None));
            pattern::check(len as u64, len, &back.read());
        }
        assert_eq!(hosts.on_gpu().first().and_then(|region| region.gpu_direct), way);
        assert!(hosts.on_gpu().iter().all(|region| region.gpu_direct == way && !region.on_demand));
        assert_eq!(count("cuMemcpyAsync") == 0, way.is_some());
    })
    .join();
}

#[rstest]
fn sending_again_asks_the_card_for_nothing_until_the_buffer_is_a_new_one(
    #[values(true, false)] has_dma_buf: bool,
) {
    Child::spawn(has_dma_buf, |has_dma_buf, _| {
        let mut hosts = Hosts::new(has_dma_buf, false, &[]);
        let (room, mut addresses) = (hosts.b.room(&[Device], LEN), Vec::new());
        for seed in 0..3 {
            let (data, earlier) = (hosts.a.pattern(&[Device], seed, LEN), hosts.registrations());
            hosts.send(&data, &room);
            let first = hosts.registrations();
            hosts.send(&data, &room);
            assert!(earlier < first && first == hosts.registrations());
            let is_narrow = |it: &Region| !it.access.intersects(Access::REMOTE) || it.span == data.span();
            assert!(hosts.on_gpu().iter().all(is_narrow));
            addresses.push(data.span().address());
        }
        assert_eq!(addresses, [addresses[0]; 3]);
        drop(room);
        wait::until("the freed buffers to be unpinned", || hosts.on_gpu().is_empty());
    })
    .join();
}

#[test]
fn the_key_for_part_of_a_buffer_covers_no_more_though_the_whole_has_one() {
    Child::spawn((), |(), _| {
        let mut hosts = Hosts::new(true, false, &[]);
        let (mut data, room) = (hosts.a.pattern(&[Device], 1, LEN), hosts.b.room(&[Device], LEN));
        hosts.send(&data, &room);
        data.shorten(&hosts.a.context, LEN / 2);
        hosts.send(&data, &room);
        assert!(hosts.on_gpu().iter().any(|it| it.span == data.span().slice(0, LEN / 2)));
    })
    .join();
}

#[test]
fn memory_that_a_card_cannot_take_and_a_setting_that_forbids_it_lead_to_staging() {
    alone(|(), _| {
        for (setting, kind) in [("no", Device), ("try", Managed), ("try", Pooled), ("try", Mapped)] {
            let mut hosts = Hosts::new(true, false, &[("IB_GPU_DIRECT_RDMA", setting)]);
            cuda::fail("cuMemGetHandleForAddressRange", 0, u64::from(kind == Mapped) * 100, NOT_SUPPORTED);
            let (data, room) = (hosts.a.pattern(&[kind], 1, LEN), hosts.b.room(&[kind], LEN));
            hosts.send(&data, &room);
            assert_eq!(hosts.on_gpu(), []);
        }
    });
}

#[test]
fn a_virtual_mapping_is_registered_for_one_message_at_a_time() {
    alone(|(), _| {
        let mut hosts = Hosts::new(true, false, &[]);
        let (data, room) = (hosts.a.pattern(&[Mapped], 1, 3 << 19), hosts.b.room(&[Mapped], 3 << 19));
        hosts.send(&data, &room);
        assert_eq!((count("cuMemcpyAsync"), hosts.on_gpu()), (0, vec![]));
    });
}
