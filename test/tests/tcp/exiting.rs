//! A process that exits delivers what it has sent, and waits for no peer that is gone.

use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, process, ptr, thread};

use rstest::rstest;
use rucx_test::netns::Namespace;
use rucx_test::{Channel, Child, Node, host, pattern, wait};
use rustix::fs::{MemfdFlags, memfd_create};
use ucs::mem::Span;
use ucs::sys::fork::DeviceFile;
use uct::{Ep, EpId, Iface, Local, Post, Token};

use crate::rig::{FILLER, SHORT_TIMEOUT, TcpNode, open, open_on};

/// One whose sockets take far more than its peers' have room for.
fn lopsided(device: &str) -> Node {
    open_on(device, SHORT_TIMEOUT, &[("TCP_SNDBUF", "200k"), ("TCP_RCVBUF", "32k")]).unwrap()
}

/// Fills a connection, says how many sends completed, and when told to, leaves in the way that `how` names.
fn fill_and_leave((address, device, how): (Vec<u8>, String, String), parent: &mut Channel) {
    let mut client = lopsided(&device);
    let ep = client.establish(&address);
    parent.send(&client.fill(ep));
    parent.recv::<()>();
    leave(client, ep, &how);
}

fn leave(mut client: Node, ep: EpId, how: &str) {
    match how {
        "close" => client.close(ep),
        "drop" => drop(client),
        "fail" => {
            ucs::log::init(ucs::log::Level::Warn);
            process::exit(1)
        }
        _ => {}
    }
    process::exit(0);
}

/// A server, and a client on the other side of a link that has filled its connection and is about to leave.
fn across([here, there]: &[Namespace; 2], how: &str) -> (Node, EpId, Child, usize) {
    let mut server = there.run(|| lopsided("veth0"));
    let arguments = (server.iface.address(), "veth0".to_owned(), how.to_owned());
    let mut client = Child::spawn_in(here, arguments, fill_and_leave);
    let (back, count) = (server.accept(), client.recv());
    (server, back, client, count)
}

/// Writes without reading.
fn chatter(server: &mut Node, back: EpId) {
    let _ = server.send_bytes(back, b"never read");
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
    server.next_failure();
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
            let ep = sending.establish(&parent.recv::<Vec<u8>>());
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
    static CLIENT: Mutex<Option<(Node, EpId, Channel)>> = Mutex::new(None);
    extern "C" fn fill() {
        let (mut client, ep, mut parent) = CLIENT.lock().unwrap().take().unwrap();
        parent.send(&client.fill(ep));
    }
    let mut server = open();
    let mut client = Child::spawn(server.iface.address(), |address, parent| {
        // SAFETY: the handler takes no arguments.
        unsafe { libc::atexit(fill) };
        let mut client = open();
        let ep = client.establish(&address);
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
    let (mut source, stalled) = (open(), open());
    let addresses = (source.iface.address(), stalled.iface.address());
    let mut client = Child::spawn(addresses, |(source, stalled), _| {
        let (mut reader, mut sender) = (open(), open());
        let ep = sender.establish(&stalled);
        sender.fill(ep);
        reader.establish(&source);
        thread::spawn(move || {
            let mut seeds = 0..;
            loop {
                thread::sleep(Duration::from_millis(1));
                reader.round();
                let mut messages = reader.messages.drain(..).zip(&mut seeds);
                if messages.any(|((_, bytes), seed)| bytes != pattern::bytes(seed, FILLER))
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
        seed += u64::from(source.ended.is_empty() && source.send_untracked(ep, &bytes) != Post::Full);
        source.round();
        thread::sleep(Duration::from_millis(1));
        client.is_finished()
    });
}

/// Two sends leave one held by the pace. With no limit, the last are cut short or wait behind a blocked socket.
#[rstest]
fn sends_with_no_token_arrive_once_taken(
    #[values("exit", "close", "drop")] how: &str,
    #[values(2, usize::MAX)] most: usize,
    #[values("lo", "veth0")] device: &str,
) {
    let [here, there] = &Namespace::linked();
    let mut server = if device == "lo" { here } else { there }.run(|| lopsided(device));
    let arguments = (server.iface.address(), (device.to_owned(), how.to_owned()), most);
    let mut client = Child::spawn_in(here, arguments, |(address, (device, how), most), parent| {
        let mut client = lopsided(&device);
        let ep = client.establish(&address);
        let is_taken =
            |&seed: &usize| client.send_untracked(ep, &pattern::bytes(seed as u64, FILLER)) != Post::Full;
        parent.send(&(0..most).take_while(is_taken).count());
        leave(client, ep, &how);
    });
    let count = client.recv();
    if device == "lo" {
        wait::until("the exit", || client.is_finished());
    } else {
        thread::sleep(Duration::from_millis(200));
    }
    server.drain(count);
    server.next_failure();
    assert!(server.messages.is_empty());
}

#[test]
fn a_send_with_no_token_is_not_taken_behind_a_callers_buffer() {
    static PAYLOAD: [u8; 1 << 20] = [0; _];
    let (mut client, server) = (lopsided("lo"), lopsided("lo"));
    let ep = client.establish(&server.iface.address());
    let payload = Local::new(Span::of(&PAYLOAD), None);
    // SAFETY: the payload is static.
    assert_eq!(unsafe { client.iface.ep(ep).send_zcopy(b"", payload, Token(1)) }, Ok(Post::InFlight));
    assert_eq!(
        [client.send_untracked(ep, b"next"), client.send_bytes(ep, b"next")],
        [Post::Full, Post::InFlight]
    );
}

/// The client is process 2 of a container, whose process 1 ends with it.
#[test]
fn exit_waits_for_a_peer_on_this_host_that_is_in_another_container() {
    let namespace = Namespace::new();
    let mut server = namespace.run(|| lopsided("lo"));
    let arguments = (server.iface.address(), "lo".to_owned(), "exit".to_owned());
    let mut client = Child::spawn_in(&namespace, arguments, |arguments, parent| {
        // SAFETY: no other thread holds a lock, since the library has not been used yet.
        unsafe {
            assert_eq!(libc::unshare(libc::CLONE_NEWPID), 0);
            host::in_fork(|| host::in_fork(|| fill_and_leave(arguments, parent)));
        }
    });
    let (back, count) = (server.accept(), client.recv());
    client.send(&());
    thread::sleep(SHORT_TIMEOUT);
    assert!(!client.is_finished());
    chatter(&mut server, back);
    server.drain(count);
    client.join();
}

#[rstest]
fn the_child_that_is_left_behind_maps_no_device_and_a_signal_ends_it(
    #[values(libc::SIGTERM, libc::SIGINT, libc::SIGHUP)] signal: i32,
) {
    const DEVICE: &str = "/memfd:device";
    fn client((address, signal): (Vec<u8>, i32), _: &mut Channel) {
        let (mut client, file) = (lopsided("lo"), memfd_create("device", MemfdFlags::CLOEXEC).unwrap());
        // SAFETY: the file stays open until the exit, and nothing uses its mapping.
        let _device = unsafe {
            libc::signal(signal, libc::SIG_IGN);
            let page =
                libc::mmap(ptr::null_mut(), 4096, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0);
            assert_ne!(page, libc::MAP_FAILED);
            DeviceFile::new(file.as_raw_fd(), DEVICE).unwrap()
        };
        let ep = client.establish(&address);
        client.fill(ep);
        process::exit(0);
    }
    Child::spawn(signal, |signal, _| {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid())).unwrap();
        let server = lopsided("lo");
        Child::spawn((server.iface.address(), signal), client).join();
        let ours = format!("(rucx-linger) S {} ", process::id());
        let mut pid = 0;
        wait::until("the adoption", || {
            let mut stats = fs::read_dir("/proc")
                .unwrap()
                .flatten()
                .flat_map(|it| fs::read_to_string(it.path().join("stat")));
            stats
                .find_map(|stat| stat.split_once(&ours)?.0.trim().parse().ok())
                .map(|found| pid = found)
                .is_some()
        });
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        assert!(maps.contains("[stack]") && !maps.contains(DEVICE), "{maps}");
        let mut status = 0;
        // SAFETY: the process is our child, which nobody else reaps.
        unsafe {
            libc::kill(pid, signal);
            wait::until("its end", || libc::waitpid(pid, &mut status, libc::WNOHANG) == pid);
        }
        assert_eq!(libc::WTERMSIG(status), signal);
    })
    .join();
}

#[test]
fn a_program_that_has_failed_waits_only_for_the_timeout_and_warns() {
    let log = host::log_of(&[], (), |(), _| {
        let namespaces = Namespace::linked();
        let (_server, _, mut client, _) = across(&namespaces, "fail");
        let start = Instant::now();
        client.send(&());
        assert_eq!(client.exit_code(), Some(1));
        assert!(start.elapsed() >= SHORT_TIMEOUT);
    });
    assert!(log.contains("has not taken"), "{log}");
}
