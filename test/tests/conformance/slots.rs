//! Writing a message in place, and taking messages at a peek.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::pattern;
use ucs::mem::Span;
use uct::{Ep, Iface, Messages, Peek, Post, Slot, Token};

use crate::rig::{Rig, Side};
use crate::subject::*;

/// Posts the pattern of `seed` as a head and a body, polling until there is room.
fn write(rig: &mut Rig, side: Side, seed: u64, head_len: usize, len: usize) {
    let message = pattern::bytes(seed, len);
    let (head, body) = message.split_at(head_len);
    rig.get("room", |rig| {
        let mut slot = rig.nodes[side.node].iface.ep(side.ep).reserve(len, Token::NONE).unwrap()?;
        assert_eq!(slot.bytes().len(), len);
        // SAFETY: the body is a slice, and the two parts of the message are as long as the slot.
        unsafe { slot.write(head_len, |out| out.copy_from_slice(head), Span::of(body)) };
        assert_ne!(slot.commit(len), Post::Full);
        Some(())
    });
}

#[apply(every_transport)]
fn a_head_and_a_body_of_any_lengths_arrive_as_one_message(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    for len in [0, 1, 55, 56, 57, 64, 65, 600, rig.caps().max_send] {
        for head_len in [0, 9, 56, 57, 100].map(|head_len| len.min(head_len)) {
            write(&mut rig, client, head_len as u64, head_len, len);
            rig.expect(server, head_len as u64, len);
        }
    }
}

#[apply(every_transport)]
fn a_slot_that_is_dropped_sends_nothing_and_keeps_no_room(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    for len in [8, 200, rig.caps().max_send] {
        // Behind nothing, and behind sends that may still be waiting for a doorbell.
        for sent in [0, 12] {
            (0..sent).for_each(|seed| _ = rig.send(client, seed, 20));
            for _ in 0..2000 {
                rig.get("room", |rig| {
                    let slot = rig.nodes[client.node].iface.ep(client.ep).reserve(len, Token(u64::MAX));
                    slot.unwrap().map(|mut slot| slot.bytes()[..8].fill(0xee))
                });
            }
            rig.run(client, |ep, token| ep.flush(token)).unwrap();
            rig.send(client, sent, len);
            (0..sent).for_each(|seed| rig.expect(server, seed, 20));
            rig.expect(server, sent, len);
        }
    }
}

#[apply(every_transport)]
fn a_peek_leaves_for_the_poll_what_it_does_not_consume(subject: Subject) {
    const COUNT: u64 = 30;
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    (0..COUNT).for_each(|seed| _ = rig.send(client, seed, 24));
    let mut peeked = Vec::new();
    if let Peek::Messages(first) = rig.nodes[server.node].iface.peek() {
        assert_eq!(first.ep(), server.ep);
        peeked.push((server.ep, first.front().to_vec()));
        if let Some(second) = first.consume()() {
            assert!(!second.is_first());
            pattern::check(1, 24, second.front());
        }
    }
    rig.nodes[server.node].messages.extend(peeked);
    (0..COUNT).for_each(|seed| rig.expect(server, seed, 24));
}
