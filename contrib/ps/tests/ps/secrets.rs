//! Who may join, and what a refusal says and logs.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use rstest::rstest;
use rucx_ps::rpc::wire::{self, Hello, Shape};
use rucx_ps::rpc::{Caller, ConnectionOptions, Secret};
use rucx_ps::{Client, Code, Deployment, LocalShard, Registration, Result};
use rucx_test::assert_says;
use ucp::{ConnectOptions, Envelope, MapOptions, Tag, Worker};

use crate::{ANY_PORT, Cluster, Scratch, complaint_of, eventually, get, map_of, output_of, spec, ucx_ps};

const SECRET: &str = "correct horse battery staple";

fn options(secret: Option<&str>) -> ConnectionOptions {
    let mut options = ConnectionOptions::default();
    options.secret = secret.map(|text| Secret::new(text).unwrap());
    options
}

fn guarded(transport: &str) -> (Cluster, Scratch) {
    let file = Scratch::new(SECRET);
    (Cluster::start(transport, &format!("--secret-file {}", file.0.display())), file)
}

fn connect(cluster: &Cluster, secret: Option<&str>) -> Result<Client> {
    Client::connect(&cluster.context, &cluster.deployment, options(secret))
}

#[rstest]
fn only_a_client_with_the_secret_joins_and_rebuilds_its_lanes(#[values("sm", "tcp")] transport: &str) {
    let (cluster, _file) = guarded(transport);
    for secret in [None, Some("incorrect horse battery staple")] {
        let error = connect(&cluster, secret).unwrap_err();
        assert!(error.code() == Code::Denied && !error.to_string().contains("default"), "{error}");
    }
    let mut client = connect(&cluster, Some(SECRET)).unwrap();
    let table = client.create_table(&spec(1)).unwrap();
    client.shards()[0].endpoints().for_each(|endpoint| endpoint.break_lanes());
    client.update(&table, &cluster.pair(), &[-1.0; 2]).unwrap();
    assert_eq!(get(&mut client, &table, &cluster.pair()), [1.0; 2]);
    assert_says(&cluster.log.text(), &["refused a join from 127.0.0.1:", "secret is missing or wrong"]);
    assert!(!format!("{} {client:?}", cluster.log.text()).contains("horse"));
}

#[test]
fn in_the_guest_a_client_with_the_secret_joins_over_rc() {
    let file = Scratch::new(SECRET);
    let mut bench =
        ucx_ps("rc", "bench --local --verify --local-shards 1 --clients 1 --seconds 0 --rows 10 --keys 5");
    assert_says(&output_of(bench.arg("--secret-file").arg(&file.0)), &["verified"]);
}

#[test]
fn a_client_with_a_secret_does_not_trust_a_server_without_it() {
    assert_eq!(connect(&Cluster::start("tcp", ""), Some(SECRET)).unwrap_err().code(), Code::Denied);
}

#[test]
fn the_coordinator_needs_the_secret_too() {
    let (file, context) = (Scratch::new(SECRET), crate::context("tcp"));
    let mut command = ucx_ps("tcp", &format!("coordinate --shards - --listen {ANY_PORT}"));
    command.env(Secret::VARIABLE, &file.0);
    let mut coordinator = LocalShard::spawn(command).unwrap();
    let deployment = Deployment::new("default", vec![coordinator.address()]).unwrap();
    coordinator.assign(&deployment).unwrap();
    let caller = Caller::new(&context).unwrap();
    let open = |secret| Registration::open(&caller, coordinator.address(), &deployment, options(secret));
    assert_eq!(open(None).unwrap_err().code(), Code::Denied);
    assert_eq!(open(Some(SECRET)).unwrap().roster().unwrap(), [None]);
}

#[test]
fn a_secret_file_works_however_it_was_saved() {
    let (cluster, _file) = guarded("tcp");
    let windows = format!("\u{feff}{SECRET}\r\n");
    let utf16 = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect();
    let stats = || ucx_ps("tcp", &format!("stats --shards {}", map_of(&cluster.deployment)));
    for bytes in [
        format!("{SECRET}\n").into_bytes(),
        windows.clone().into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        output_of(stats().env(Secret::VARIABLE, &Scratch::new(bytes).0));
    }
    for (text, cause) in [("\u{feff}\r\n".into(), "at least 16"), ("x".repeat(1 << 17), "more than")] {
        assert_says(&complaint_of(stats().arg("--secret-file").arg(&Scratch::new(text).0)), &[cause]);
    }
    let complaint = complaint_of(stats().args(["--secret-file", SECRET]));
    assert!(complaint.contains("secret file") && !complaint.contains("horse"), "{complaint}");
}

/// The ticket in the connection request of a client that has the secret.
fn overheard_ticket(cluster: &Cluster) -> u64 {
    let worker = Worker::new(&cluster.context).unwrap();
    let listener = worker.listen(ANY_PORT.parse().unwrap()).unwrap();
    let deployment = Deployment::new("default", vec![listener.local_address()]).unwrap();
    let (context, mut ticket) = (&cluster.context, None);
    thread::scope(|scope| {
        let client =
            scope.spawn(|| Client::connect(context, &deployment, options(Some(SECRET))).unwrap_err());
        eventually(|| {
            worker.progress();
            ticket = listener.try_next().map(|request| request.client_id()).or(ticket);
            client.is_finished()
        });
    });
    ticket.unwrap()
}

#[rstest]
fn a_ticket_that_was_overheard_gets_no_lane(#[values(false, true)] echoes_the_servers_proof: bool) {
    let (cluster, _file) = guarded("tcp");
    let (worker, shape) =
        (Worker::new(&cluster.context).unwrap(), Shape { lanes: 1, slots: 1, capacity: 4096 });
    let options = ConnectOptions::new().client_id(overheard_ticket(&cluster));
    let endpoint = worker.connect_socket_with(cluster.deployment.shards()[0], options).unwrap();
    let mut proof = Vec::new();
    if echoes_the_servers_proof {
        endpoint.send_active_blocking(Envelope::new(wire::CHALLENGE).eager(), [0; 40]).unwrap();
        proof = worker.receive_blocking(Tag(0), vec![0u8; 64]).unwrap().bytes()[32..].to_vec();
    }
    let responses = cluster.context.allocate(shape.region_len(), MapOptions::new()).unwrap();
    let (identity, key) = (cluster.deployment.identity(), responses.pack_key().unwrap());
    let hello = serde_json::to_vec(&Hello {
        identity,
        server_epoch: None,
        session: 1,
        shape,
        lane: 0,
        epoch: 1,
        key,
    });
    endpoint.send_active_blocking(Envelope::new(wire::JOIN).header(&proof).eager(), hello.unwrap()).unwrap();
    assert_ne!(worker.block_on(endpoint.failed()).status(), ucp::Status::Rejected);
    assert!(worker.probe(Tag(1)).is_none());
    assert_says(&cluster.log.text(), &["secret is missing or wrong"]);
}

#[test]
fn a_connection_request_does_not_hold_the_secret() {
    let (listener, context) = (TcpListener::bind(ANY_PORT).unwrap(), crate::context("tcp"));
    let deployment = Deployment::new("default", vec![listener.local_addr().unwrap()]).unwrap();
    let mut options = options(Some(SECRET));
    options.reconnect = Default::default();
    let client = thread::spawn(move || Client::connect(&context, &deployment, options).unwrap_err());
    let mut request = vec![0; 1 << 16];
    let len = listener.accept().unwrap().0.read(&mut request).unwrap();
    assert!(
        len > 0 && !request.windows(8).any(|bytes| SECRET.as_bytes().windows(8).any(|part| part == bytes))
    );
    client.join().unwrap();
}

#[test]
fn a_refusal_does_not_name_the_deployment_and_its_log_is_escaped_and_bounded() {
    let cluster = Cluster::start("tcp", "--deployment hidden");
    let caller = Caller::new(&cluster.context).unwrap();
    let address: SocketAddr = cluster.deployment.shards()[0];
    let stranger = Deployment::new("evil\n\u{1b}[2J", vec![address]).unwrap();
    for _ in 0..60 {
        let error = stranger.join(&caller, 0, options(None)).unwrap_err();
        assert!(error.code() == Code::Deployment && !error.to_string().contains("hidden"), "{error}");
        TcpStream::connect(address).unwrap().write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    }
    let log = cluster.log.text();
    assert!(log.lines().all(|line| line.contains("refused a join") && line.contains("evil")), "{log}");
    assert!(log.lines().count() < 60 && log.contains("left out") && !log.contains('\u{1b}'), "{log}");
}
