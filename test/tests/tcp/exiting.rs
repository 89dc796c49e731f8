//! A process that exits delivers what it has sent, and waits for no peer that is gone.

use std::sync::Mutex;
use std::time::Duration;
use std::{process, thread};

use rstest::rstest;
use rucx_test::netns::Namespace;
use rucx_test::{Channel, Child, host, pattern, wait};
use uct::{Ep, EpId, Iface, Post};

use crate::peer::{FILLER, Peer, SHORT_TIMEOUT};

/// One whose sockets take far more than its peers' have room for.
fn lopsided(device: &str) -> Peer {
    Peer::open(device, SHORT_TIMEOUT, &[("TCP_SNDBUF", "200k"), ("TCP_RCVBUF", "32k")]).unwrap()
}

/// Fills a connection, says how many sends completed, and when told to, leaves in the way that `how` names.
fn fill_and_leave((address, device, how): (Vec<u8>, String, String), parent: &mut Channel) {
    let mut client = lopsided(&device);
    let ep = client.connect(&address);
    parent.send(&client.fill(ep));
    parent.recv::<()>();
    match &*how {
        "close" => client.iface.ep(ep).close(),
        "drop" => drop(client),
        _ => {}
    }
    process::exit(0);
}

/// A server, and a client on the other side of a link that has filled its connection and is about to leave.
fn across([here, there]: &[Namespace; 2], how: &str) -> (Peer, EpId, Child, usize) {
    let mut server = there.run(|| lopsided("veth0"));
    let arguments = (server.iface.address(), "veth0".to_owned(), how.to_owned());
    let mut client = Child::spawn_in(here, arguments, fill_and_leave);
    let (back, count) = (server.accept(), client.recv());
    (server, back, client, count)
}

/// Writes without reading.
fn chatter(server: &mut Peer, back: EpId) {
    let _ = server.send(back, 1, b"never read");
    let _ = server.iface.arm();
    thread::sleep(Duration::from_millis(50));
}

#[rstest]
fn a_peer_on_this_host_gets_everything_though_it_first_waits_for_the_exit_and_sends(
    #[values("exit", "close", "drop")] how: &str,
) {
    let mut server = lopsided("lo");
    let mut client = Child::spawn((server.iface.address(), "lo".to_owned(), how.to_owned()), fill_and_leave);
    let (back, count) = (server.accept(), client.recv());
    chatter(&mut server, back);
    client.send(&());
    client.join();
    chatter(&mut server, back);
    server.drain(count);
    server.failure();
}

#[rstest]
fn exit_waits_for_a_distant_peer_that_computes_past_the_timeout(
    #[values("exit", "close", "drop")] how: &str,
) {
    let namespaces = Namespace::linked();
    let (mut server, back, mut client, count) = across(&namespaces, how);
    client.send(&());
    thread::sleep(SHORT_TIMEOUT * 3 / 2);
    assert!(!client.is_finished());
    chatter(&mut server, back);
    server.drain(count);
    client.join();
}

#[rstest]
fn exit_does_not_wait_for_a_peer_that_is_gone(#[values("closed", "unreachable")] fate: &str) {
    let namespaces = Namespace::linked();
    let (server, back, mut client, _) = across(&namespaces, "exit");
    let mut server = Some(server);
    server.iter_mut().for_each(|server| chatter(server, back));
    client.send(&());
    thread::sleep(Duration::from_millis(100));
    if fate == "closed" {
        drop(server.take())
    } else {
        namespaces[1].drop_every_packet()
    }
    client.join();
}

/// Each has filled the connection that it made, and reads neither.
#[test]
fn two_processes_that_exit_with_unread_data_do_not_wait_for_each_other() {
    let namespaces = Namespace::linked();
    let mut children = namespaces.each_ref().map(|namespace| {
        Child::spawn_in(namespace, (), |(), parent| {
            let (mut sending, idle) = (lopsided("veth0"), lopsided("veth0"));
            parent.send(&idle.iface.address());
            let ep = sending.connect(&parent.recv::<Vec<u8>>());
            parent.send(&sending.fill(ep));
            parent.recv::<()>();
            process::exit(0);
        })
    });
    let addresses = children.each_mut().map(|child| child.recv::<Vec<u8>>());
    children.iter_mut().zip(addresses.iter().rev()).for_each(|(child, address)| child.send(address));
    children.iter_mut().for_each(|child| _ = child.recv::<usize>());
    children.iter_mut().for_each(|child| child.send(&()));
    children.into_iter().for_each(Child::join);
}

#[test]
fn what_the_programs_own_exit_handler_sends_arrives() {
    static CLIENT: Mutex<Option<(Peer, EpId, Channel)>> = Mutex::new(None);
    extern "C" fn fill() {
        let (mut client, ep, mut parent) = CLIENT.lock().unwrap().take().unwrap();
        parent.send(&client.fill(ep));
    }
    let mut server = Peer::new();
    let mut client = Child::spawn(server.iface.address(), |address, parent| {
        // SAFETY: the handler takes no arguments.
        unsafe { libc::atexit(fill) };
        let mut client = Peer::new();
        let ep = client.connect(&address);
        // SAFETY: the process exits before the original is used again.
        *CLIENT.lock().unwrap() = Some((client, ep, unsafe { std::ptr::read(parent) }));
        process::exit(0);
    });
    let (back, count) = (server.accept(), client.recv());
    client.join();
    chatter(&mut server, back);
    server.drain(count);
}

#[test]
fn a_thread_that_reads_while_its_process_exits_sees_no_gap() {
    let (mut source, stalled) = (Peer::new(), Peer::new());
    let addresses = (source.iface.address(), stalled.iface.address());
    let mut client = Child::spawn(addresses, |(source, stalled), _| {
        let (mut reader, mut sender) = (Peer::new(), Peer::new());
        let ep = sender.connect(&stalled);
        sender.fill(ep);
        reader.connect(&source);
        thread::spawn(move || {
            let mut seeds = 0..;
            loop {
                thread::sleep(Duration::from_millis(1));
                reader.round();
                let mut messages = reader.messages.drain(..).zip(&mut seeds);
                if messages.any(|(bytes, seed)| bytes != pattern::bytes(seed, FILLER))
                    || !reader.ended.is_empty()
                {
                    host::exit_now(1);
                }
            }
        });
        process::exit(0);
    });
    let (ep, mut seed) = (source.accept(), 0);
    wait::until("the exit", || {
        let bytes = pattern::bytes(seed, FILLER);
        seed += u64::from(source.ended.is_empty() && source.send(ep, 0, &bytes) != Post::Full);
        source.round();
        thread::sleep(Duration::from_millis(1));
        client.is_finished()
    });
}
