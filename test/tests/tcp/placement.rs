//! Long messages go from the sender's buffer to the receiver's, and hardly pass through ours.

use rstest::rstest;
use rucx_test::{Node, pattern, wait};
use ucs::mem::Span;
use uct::{Ep, Event, Iface, Local, Post, Token};

use crate::rig::{TcpNode, open_with};

/// Sends `sources`, each behind its index, places them, and returns the peers.
fn transfer(settings: &[(&str, &str)], sources: &[Vec<u8>]) -> (Node, Node) {
    let mut targets: Vec<_> = sources.iter().map(|source| vec![0; source.len()]).collect();
    let (mut client, mut server) = (open_with(settings), open_with(settings));
    let ep = client.establish(&server.iface.address());
    let (mut posted, mut heads, mut placing) = (0, 0, false);
    wait::until("the transfer", || {
        while let Some(source) = sources.get(posted) {
            let payload = Local::new(Span::of(source), None);
            // SAFETY: the sources outlive the interface's use of them.
            let answer = client
                .try_post(ep, |ep, token| unsafe { ep.send_zcopy(&posted.to_le_bytes(), payload, token) });
            match answer.unwrap().0 {
                Post::Full => break,
                _ => posted += 1,
            }
        }
        client.round();
        while let Some(event) = server.iface.poll() {
            match event {
                Event::Message { ep, data, rest } => {
                    let (index, head) = data.split_first_chunk().unwrap();
                    assert_eq!((usize::from_le_bytes(*index), placing), (heads, false));
                    let (front, back) = targets[heads].split_at_mut(head.len());
                    front.copy_from_slice(head);
                    assert_eq!(back.len(), rest);
                    heads += 1;
                    let target = Local::new(Span::of_mut(back), None);
                    // SAFETY: nothing touches this target until the transfer is over.
                    placing = unsafe { server.iface.ep(ep).receive_rest(target, Token(2)) } != Ok(Post::Done);
                }
                Event::Completed { result, .. } => placing = result.is_err(),
                _ => {}
            }
        }
        heads == sources.len() && !placing
    });
    assert!(targets == sources);
    (client, server)
}

#[rstest]
fn a_stream_of_long_messages_is_read_straight_into_place(#[values(64 << 10, 1 << 20)] len: usize) {
    let sources: Vec<_> = (0..32).map(|seed| pattern::bytes(seed, len)).collect();
    let (_, server) = transfer(&[], &sources);
    let buffered = 32 * len - server.counter("placed_bytes") as usize;
    // The first read is a whole buffer, since nothing says yet that long messages are coming.
    assert!(buffered <= (128 << 10) + 32 * 4096, "{buffered}");
}

#[test]
fn queued_zero_copy_sends_share_a_write() {
    let sources: Vec<_> = (0..32).map(|seed| pattern::bytes(seed, 500)).collect();
    assert_eq!(transfer(&[], &sources).0.counter("send_calls"), 2);
}

#[rstest]
fn any_mix_of_lengths_survives_short_writes(#[values("auto", "64k")] buffer: &str) {
    let mut random = fastrand::Rng::with_seed(5);
    let mut length = || {
        let scale = random.u32(0..19);
        random.usize(0..1 << scale)
    };
    let sources: Vec<_> = (0..500).map(|seed| pattern::bytes(seed, length())).collect();
    transfer(&[("TCP_SNDBUF", buffer)], &sources);
}
