//! Nothing that was reported sent is lost, however the sender leaves.

use rstest::rstest;
use rucx_test::{Child, wait};
use ucs::Status;
use uct::{Iface, Post, Token};

use crate::rig::{TcpNode, open, pair};

#[rstest]
fn a_full_socket_with_unread_input_is_delivered_after(#[values("close", "drop")] leaving: &str) {
    let (mut client, mut server) = (open(), open());
    let (ep, back) = (client.establish(&server.iface.address()), server.accept());
    let count = client.fill(ep);
    assert_eq!(server.send_bytes(back, b"never read"), Post::Done);
    if leaving == "close" {
        client.close(ep);
        client.until("the end", |client| !client.ended.is_empty());
        assert!(client.ended[&ep].is_none() && client.completed.len() == 1 && client.messages.is_empty());
    } else {
        drop(client);
    }
    let _ = server.iface.arm();
    assert_eq!(server.send_bytes(back, b"after the close"), Post::Done);
    server.drain(count);
    assert_eq!(server.next_failure().status(), Status::ConnectionReset);
}

#[test]
fn a_write_error_loses_nothing_that_had_arrived_and_raises_no_signal() {
    Child::spawn((), |(), _| {
        // SAFETY: it only restores the default, which ends the process.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let (mut client, mut server) = (open(), open());
        let (ep, back) = (client.establish(&server.iface.address()), server.accept());
        assert_eq!(client.send_bytes(ep, b"last words"), Post::Done);
        drop(client);
        // Arming writes what is held, and reads nothing.
        wait::until("a write to fail", || {
            let _ = server.iface.arm();
            server.send_bytes(back, b"anyone?") == Post::Full
        });
        let last_taken = Token(server.last_token.0 - 1);
        assert_eq!(server.next_failure().status(), Status::ConnectionReset);
        assert_eq!(server.receive(1), [b"last words"]);
        assert_eq!(server.completed.last(), Some(&(last_taken, Err(Status::ConnectionReset))));
    })
    .join();
}

#[rstest]
fn a_forked_child_neither_ends_a_connection_nor_keeps_it_open(#[values(true, false)] drops: bool) {
    Child::spawn(drops, |drops, _| {
        let (mut client, mut server, ep) = pair();
        // SAFETY: the child uses only the allocator, which glibc keeps usable, and this library.
        let child = unsafe { libc::fork() };
        if child == 0 {
            if drops {
                drop((client, server));
                let (mut client, mut server, ep) = pair();
                let _ = client.send_bytes(ep, b"own");
                assert_eq!(server.receive(1), [b"own"]);
            } else {
                let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
                std::thread::sleep(wait::DEADLINE * 2);
            }
            std::process::exit(0);
        }
        let mut status = -1;
        if drops {
            // SAFETY: `status` is writable.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        }
        assert_eq!(client.send_bytes(ep, b"still here"), Post::Done);
        assert_eq!(server.receive(1), [b"still here"]);
        drop(client);
        assert_eq!(server.next_failure().status(), Status::ConnectionReset);
        if !drops {
            // SAFETY: it is our own child, and `status` is writable.
            unsafe { (libc::kill(child, libc::SIGKILL), libc::waitpid(child, &mut status, 0)) };
        }
    })
    .join();
}
