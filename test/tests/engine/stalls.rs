//! Senders that run out of credit: those that have to be let on, and those that have to wait.

use std::time::Duration;

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::pattern;
use ucp::raw::{AmFlags, EndpointId, Posted};

use crate::between_workers;
use crate::rig::{A, B, Buffer, Fabric, Rig};

const LEN: usize = 1000;
const BUDGET: usize = 16 << 10;
const SMALL: (&str, &str) = ("UNEXPECTED_BUDGET", "16k");
/// Three times the budget.
const COUNT: usize = 50;

#[derive(Clone, Copy, Debug)]
enum Way {
    Tagged,
    Stream,
}

/// Sends `COUNT` messages, each once the last is complete.
struct BlockingSender {
    node: usize,
    to: EndpointId,
    way: Way,
    sent: Vec<Buffer>,
    last: Option<Posted>,
}

impl BlockingSender {
    fn new(rig: &mut Rig, node: usize, way: Way) -> Self {
        Self { node, to: rig.connect(node, 1 - node), way, sent: Vec::new(), last: None }
    }

    /// Sends what it can, and says whether all is complete.
    fn step(&mut self, rig: &mut Rig) -> bool {
        while self
            .last
            .is_none_or(|last| rig.node(self.node).outcome(last).inspect(|it| it.result.unwrap()).is_some())
        {
            // A send that is complete has no more need of its buffer.
            self.sent.last_mut().into_iter().for_each(|sent| sent.bytes_mut().fill(0));
            let index = self.sent.len();
            if index == COUNT {
                return true;
            }
            let (engine, mut out) = (rig.engine(self.node), Buffer::pattern(index as u64, LEN));
            let posted = match self.way {
                Way::Tagged => engine.tag_send(self.to, index as u64, out.source(), 0),
                Way::Stream => engine.stream_send(self.to, out.source(), 0),
            };
            self.last = Some(posted.unwrap());
            self.sent.push(out);
        }
        false
    }

    /// Receives all that the other node has sent to this one.
    fn receive(&self, rig: &mut Rig) {
        for index in 0..COUNT as u64 {
            let (engine, mut room) = (rig.engine(self.node), Buffer::room(LEN));
            let posted = match self.way {
                Way::Tagged => Ok(engine.tag_receive(0, 1 << 63, room.sink(), 0)),
                Way::Stream => engine.stream_receive(self.to, room.sink(), usize::MAX, 0),
            };
            rig.finish(self.node, posted);
            pattern::check(index, LEN, room.bytes());
        }
    }
}

/// Lets a minute of simulated time go by, in which `sender` does what it can.
fn idle(rig: &mut Rig, mut sender: impl FnMut(&mut Rig)) {
    for _ in 0..1200 {
        sender(rig);
        (0..8).for_each(|turn| _ = rig.node(turn).turn());
        rig.network.advance(Duration::from_millis(50));
    }
}

fn until_sent(rig: &mut Rig, senders: &mut [BlockingSender]) {
    rig.until("the sends", |rig| {
        rig.network.advance(Duration::from_millis(1));
        senders.iter_mut().fold(true, |all, sender| sender.step(rig) & all)
    });
}

#[apply(between_workers)]
fn two_workers_that_each_send_past_the_budget_before_they_receive_both_finish(
    fabric: Fabric,
    #[values(Way::Tagged, Way::Stream)] way: Way,
) {
    let mut rig = Rig::new(fabric, &[SMALL]);
    let mut senders = [A, B].map(|node| BlockingSender::new(&mut rig, node, way));
    until_sent(&mut rig, &mut senders);
    senders.iter().for_each(|sender| sender.receive(&mut rig));
}

#[apply(between_workers)]
fn a_receiver_that_waits_for_a_later_message_takes_the_earlier_and_keeps_them_when_their_sender_goes(
    fabric: Fabric,
    #[values(true, false)] probes: bool,
) {
    let mut rig = Rig::new(fabric, &[SMALL]);
    let [mut sender, receiver] = [A, B].map(|node| BlockingSender::new(&mut rig, node, Way::Tagged));
    let mut room = Buffer::room(8);
    if !probes {
        _ = rig.engine(B).tag_receive(1 << 63, !0, room.sink(), 0);
    }
    rig.until("the sends", |rig| {
        rig.network.advance(Duration::from_millis(1));
        assert!(!probes || rig.engine(B).tag_probe(1 << 63, !0, false).is_none());
        sender.step(rig)
    });
    rig.engine(A).shut_down();
    rig.until("the sender's end", |rig| !rig.node(B).failures.is_empty());
    receiver.receive(&mut rig);
    rig.engine(B).shut_down();
}

#[rstest]
fn a_receiver_holds_no_more_than_its_budget_unless_it_waits_and_then_no_more_than_its_limit(
    #[values(Way::Tagged, Way::Stream)] way: Way,
    #[values(true, false)] waits: bool,
) {
    let mut rig = Rig::new(Fabric::SimStream, &[SMALL, ("MAX_UNEXPECTED_SIZE", "20k")]);
    let [mut sender, receiver] = [A, B].map(|node| BlockingSender::new(&mut rig, node, way));
    let mut room = Buffer::room(8);
    if waits {
        _ = rig.engine(B).tag_receive(1 << 63, !0, room.sink(), 0);
    }
    idle(&mut rig, |rig| assert!(!sender.step(rig)));
    let allowed = BUDGET + if waits { 20 << 10 } else { 0 };
    assert_eq!(sender.sent.len() - 1, allowed / LEN);

    let mut rooms = Vec::from_iter((0..COUNT).map(|_| Buffer::room(LEN)));
    let post = |room: &mut Buffer| match way {
        Way::Tagged => Ok(rig.engine(B).tag_receive(0, 1 << 63, room.sink(), 0)),
        Way::Stream => rig.engine(B).stream_receive(receiver.to, room.sink(), usize::MAX, 0),
    };
    let receives = Vec::from_iter(rooms.iter_mut().map(post));
    until_sent(&mut rig, std::slice::from_mut(&mut sender));
    for (index, (receive, room)) in (0..).zip(receives.into_iter().zip(&rooms)) {
        rig.finish(B, receive);
        pattern::check(index, LEN, room.bytes());
    }
    rig.engine(B).shut_down();
}

#[test]
fn senders_that_take_turns_do_not_use_up_the_limit() {
    let mut rig = Rig::new(Fabric::SimStream, &[SMALL, ("MAX_UNEXPECTED_SIZE", "64k")]);
    let mut room = Buffer::room(8);
    _ = rig.engine(B).tag_receive(1 << 63, !0, room.sink(), 0);
    for _ in 0..4 {
        let [mut sender, receiver] = [A, B].map(|node| BlockingSender::new(&mut rig, node, Way::Tagged));
        idle(&mut rig, |rig| _ = sender.step(rig));
        assert!(sender.step(&mut rig));
        receiver.receive(&mut rig);
    }
    rig.engine(B).shut_down();
}

#[rstest]
fn past_its_limit_on_messages_a_worker_makes_senders_wait_and_loses_none(
    #[values(Fabric::Shm, Fabric::Tcp, Fabric::Rc, Fabric::Ud)] fabric: Fabric,
    #[values(true, false)] are_rendezvous: bool,
) {
    /// What a sender has credit for when it is refused more, in short messages and in RTSs.
    const AHEAD: [usize; 2] = [3 << 15, 3 << 10];
    let (mut rig, to) = Rig::connected(fabric, &[("MAX_UNEXPECTED_MESSAGES", "1000")]);
    let (ahead, mut out, mut room) =
        (AHEAD[usize::from(are_rendezvous)], Buffer::pattern(1, 8), Buffer::room(8));
    let mut send = |tag| match are_rendezvous {
        true => rig.engine(A).am_send(to, 0, &u64::to_le_bytes(tag), out.source(), AmFlags::RENDEZVOUS, 0),
        false => rig.engine(A).tag_send(to, tag, out.source(), 0),
    };
    let last = (0..ahead as u64 + 2000).map(&mut send).last().unwrap();
    rig.until("the limit", |rig| rig.engine(B).load().messages >= ahead);
    (0..2000).for_each(|turn| _ = rig.node(turn).turn());
    assert_eq!(rig.engine(B).load().messages, ahead);

    for index in 0..ahead as u64 + 2000 {
        if are_rendezvous {
            let message = rig.get("an RTS", |rig| rig.node(B).messages.pop_front());
            let ucp::raw::AmPayload::Rendezvous(remote) = message.payload() else {
                panic!("its data came too")
            };
            assert_eq!(message.header(), index.to_le_bytes());
            rig.engine(B).discard(remote, Ok(()));
        } else {
            let receive = rig.engine(B).tag_receive(0, 0, room.sink(), 0);
            assert_eq!(rig.finish(B, Ok(receive)).tag, index);
        }
    }
    rig.finish(A, last);
}
