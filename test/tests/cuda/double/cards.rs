//! Choosing the card beside the GPU that the application uses, on a made-up host with eight of each.

use rucx_test::sysfs::Sysfs;
use rucx_test::{cu, cuda};
use ucp::Context;
use ucp::raw::Engine;
use uct::ib::fake::{Card, Fabric};

use crate::rig::{Way, alone};

/// A worker of rank 0 on the first socket. GPU 0 is beside card `first_gpu`, and GPU 1 beside the next.
struct Host {
    engine: Engine,
    _sysfs: Sysfs,
}

impl Host {
    fn new(first_gpu: usize) -> Self {
        let (sysfs, config) = (Sysfs::eight_cards_and_gpus("card", first_gpu), Way::Rc.config());
        let cards = Vec::from_iter((0..8).map(|slot| Card::infiniband(&format!("card{slot}"), slot + 1)));
        let domains = Fabric::new().host(&cards, &config.transports.ib).unwrap();
        let builder = Context::builder().config(config).domains(domains).topology(sysfs.seen_by(0, 0..16));
        Self { engine: Engine::new(&builder.build().unwrap()).unwrap(), _sysfs: sysfs }
    }

    /// The port that it would try first for another host.
    fn first_choice(&mut self) -> String {
        let domains = Fabric::new().host(&[Card::infiniband("peer", 99)], &Default::default()).unwrap();
        let peer = Context::builder().config(Way::Rc.config()).domains(domains).build().unwrap();
        let endpoint = self.engine.connect(&Engine::new(&peer).unwrap().address(false).unwrap()).unwrap();
        self.engine.endpoint_info(endpoint).unwrap().route.unwrap().1
    }
}

fn is_active(gpu: i32) -> bool {
    let (mut flags, mut is_active) = (0_u32, 0_i32);
    cu!(cuDevicePrimaryCtxGetState(gpu, &raw mut flags, &raw mut is_active));
    is_active != 0
}

#[test]
fn the_card_behind_the_gpus_switch_comes_first_on_either_socket() {
    alone(|(), _| {
        cuda::start();
        for slot in 0..8 {
            assert_eq!(Host::new(slot).first_choice(), format!("card{slot}:1"));
        }
        assert!(!is_active(1));
    });
}

#[test]
fn a_gpu_that_is_chosen_after_the_worker_was_made_counts_and_no_other_gets_a_context() {
    alone(|(), _| {
        cu!(cuInit(0_u32));
        let (mut host, mut context) = (Host::new(5), 0_usize);
        assert_eq!(host.first_choice(), "card0:1");
        assert!(!is_active(0) && !is_active(1));
        cu!(cuDevicePrimaryCtxRetain(&raw mut context, 1_i32));
        assert_eq!(host.first_choice(), "card6:1");
        assert!(!is_active(0));
    });
}
