//! Damaged addresses and keys, strangers at the ports, and wrong settings.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::netns::Namespace;
use rucx_test::{Child, assert_says, host, pattern, seccomp};
use ucp::{Config, Context, MapOptions, Status, Transport};

use crate::on_each_transport;
use crate::rig::{A, B, Node, Rig};

/// `bytes` with each bit flipped, each tail zeroed, and each tail cut off.
fn damaged(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let flipped = (0..bytes.len() * 8).map(|bit| {
        let mut copy = bytes.to_vec();
        copy[bit / 8] ^= 1 << (bit % 8);
        copy
    });
    let cut = (0..bytes.len()).map(|len| bytes[..len].to_vec());
    let zeroed = cut.clone().map(|head| [&head[..], &vec![0; bytes.len() - head.len()]].concat());
    flipped.chain(cut).chain(zeroed).filter(move |copy| copy != bytes)
}

#[apply(on_each_transport)]
fn a_damaged_address_or_key_is_an_error(transport: Transport) {
    let (mut rig, endpoint) = Rig::on(transport, &[]);
    let region = rig.engine(B).context().allocate(8, MapOptions::new()).unwrap();
    let (address, key, engine) = (rig.node(B).address(), region.pack_key().unwrap(), rig.engine(A));
    for address in damaged(&address) {
        assert_eq!(engine.connect(&address).unwrap_err().status(), Status::InvalidAddress);
    }
    for key in damaged(&key) {
        assert_eq!(engine.unpack_key(endpoint, &key).unwrap_err().status(), Status::InvalidAddress);
    }
    assert_eq!(engine.load().endpoints, 1);
    rig.catch_up(endpoint);
}

#[test]
fn strangers_at_a_data_port_or_a_listener_are_dropped_unheard_while_others_are_served() {
    Child::spawn_in(&Namespace::new(), (), |(), _| {
        const PORTS: [&str; 2] = ["127.0.0.1:7000", "127.0.0.1:7001"];
        let server = Node::on(Transport::Tcp, &[("TCP_PORT_RANGE", "7000"), ("PEER_TIMEOUT", "2s")]);
        let (mut rig, _) = Rig::of([Node::on(Transport::Tcp, &[]), server]);
        let (_, listener) = rig.engine(B).listen(PORTS[1].parse().unwrap()).unwrap();
        let loud = [pattern::bytes(1, 4000), vec![0; 4000], b"GET / HTTP/1.1\r\n\r\n".to_vec(), Vec::new()];
        // More that fall silent after one byte than may have a handshake unfinished.
        let words = loud.into_iter().chain(vec![b"t".to_vec(); 150]);
        let knock = |port, words: &[u8]| {
            let mut stream = TcpStream::connect(port).unwrap();
            stream.write_all(words).and_then(|()| stream.set_nonblocking(true)).unwrap();
            stream
        };
        let strangers: Vec<_> = words.flat_map(|words| PORTS.map(|port| knock(port, &words))).collect();

        let direct = rig.connect(A, B);
        let called = rig.engine(A).connect_socket(listener, None, 7).unwrap();
        let request = rig.get("the request", |rig| rig.node(B).requests.pop_front());
        assert_eq!(request.client_id, 7);
        rig.engine(B).accept(request).unwrap();
        [direct, called].into_iter().for_each(|endpoint| rig.catch_up(endpoint));
        for mut stranger in strangers {
            rig.until("a stranger to be dropped", |_| match stranger.read(&mut [0]) {
                Ok(len) => len == 0 || panic!("a stranger got an answer"),
                Err(error) => error.kind() != ErrorKind::WouldBlock,
            });
        }
        let server = rig.node(B);
        assert_eq!((server.requests.len(), server.failures.len(), server.engine.load().endpoints), (0, 0, 3));
    })
    .join();
}

#[test]
fn a_peer_that_no_transport_reaches_is_explained_for_each() {
    let mut peer = Child::spawn_in(&Namespace::new(), (), |(), parent| {
        let node = Node::on(Transport::Tcp, &[]);
        parent.send(&node.address());
        parent.recv::<()>();
    });
    let error =
        Node::on(Transport::Tcp, &[("TLS", "sm,tcp")]).engine.connect(&peer.recv::<Vec<u8>>()).unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
    let reasons = [
        "shm       the peer has none (see its UCX_TLS",
        "tcp       different network namespace",
        "rc_verbs  left out by UCX_TLS=sm,tcp (add rc to allow it)",
        "ud_verbs  left out by UCX_TLS=sm,tcp (add ud to allow it)",
    ];
    assert_says(&error, &reasons);
}

#[test]
fn a_misspelt_variable_is_a_warning_with_the_nearest_name() {
    let log = host::log_of(&[("UCX_RNDV_TRESH", "4k"), ("UCX_TLS", "self")], (), |(), _| {
        ucs::log::init(ucs::log::Level::Warn);
        let context = Context::new().unwrap();
        assert_eq!(context.config().rendezvous_threshold, Config::default().rendezvous_threshold);
    });
    assert_says(&log, &["UCX_RNDV_TRESH", "did you mean UCX_RNDV_THRESH"]);
}

#[rstest]
#[case("UCX_RNDV_SCHEME", "fast", "get_zcopy")]
#[case("UCX_SHM_RING_SIZE", "1", "a size from 64K")]
#[case("UCX_NUM_EPS", "many", "a whole number")]
fn a_bad_value_is_an_error_that_names_the_variable_and_what_it_takes(
    #[case] variable: &str,
    #[case] value: &str,
    #[case] takes: &str,
) {
    let said = host::log_of(&[(variable, value), ("UCX_TLS", "self")], (), |(), _| {
        eprintln!("{}", Context::new().unwrap_err());
    });
    assert_says(&said, &[variable, value, takes]);
}

#[rstest]
#[case("UCX_TCP_PORT_RANGE", "9-8", "7000-7099")]
#[case("UCX_RCACHE_ENABLE", "yes", "userfaultfd")]
#[case("UCX_TLS", "dc,self", "taken as ib")]
#[case("UCX_NET_DEVICES", "lo,absent[0-3]", "this host lacks")]
fn a_setting_that_ucx_starts_with_is_one_warning_however_many_contexts_there_are(
    #[case] variable: &str,
    #[case] value: &str,
    #[case] why: &str,
) {
    let log = host::log_of(&[("UCX_NET_DEVICES", "lo"), (variable, value)], (), |(), _| {
        seccomp::refuse(&[libc::SYS_userfaultfd], libc::EPERM);
        ucs::log::init(ucs::log::Level::Warn);
        (0..2).for_each(|_| drop(Context::new().unwrap()));
    });
    assert_says(&log, &[variable, why]);
    assert_eq!(log.lines().count(), 1, "{log}");
}
