//! Peers in other processes, which work, compute, stop, exit and die.

use std::thread;
use std::time::Duration;

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::{Channel, Child, pattern, usage, wait};
use ucs::Status;
use uct::{Access, Caps, Ep, Iface, Remote};

use crate::rig::{Rig, SHORT_TIMEOUT, Side};
use crate::subject::*;
use crate::{rma, wakeup};

/// In the parent: starts `body` in a child, and accepts its connection.
fn spawn(rig: &mut Rig, body: rucx_test::child::Body<(Subject, Vec<u8>)>) -> (Child, Side) {
    if rig.nodes.is_empty() {
        rig.open();
    }
    let child = Child::spawn((rig.subject, rig.nodes[0].iface.address()), body);
    (child, rig.accept(0).0)
}

/// In the child: connects to the parent, and sends it the message with seed 0.
fn join((subject, address): (Subject, Vec<u8>)) -> (Rig, Side) {
    let mut rig = Rig::impatient(subject);
    let node = rig.open();
    let side = Side { node, ep: rig.nodes[node].connect(&address, b"").unwrap() };
    let token = rig.send(side, 0, 8);
    rig.finish(side, token).unwrap();
    (rig, side)
}

/// A child that stays away from its interface until it is told, and then echoes one message.
fn compute(argument: (Subject, Vec<u8>), parent: &mut Channel) {
    let (mut rig, side) = join(argument);
    parent.recv::<()>();
    rig.expect(side, 1, 100);
    let token = rig.send(side, 1, 100);
    rig.finish(side, token).unwrap();
    parent.recv::<()>();
}

fn echo(rig: &mut Rig, side: Side, child: &mut Child) {
    child.send(&());
    rig.expect(side, 1, 100);
}

#[apply(between_processes)]
fn complete_sends_arrive_though_their_process_drops_its_interface_and_exits(subject: Subject) {
    let mut rig = Rig::new(subject);
    let (child, side) = spawn(&mut rig, |argument, _| {
        let (mut rig, side) = join(argument);
        for token in Vec::from_iter((1..300).map(|seed| rig.send(side, seed, 900))) {
            rig.finish(side, token).unwrap();
        }
    });
    rig.expect(side, 0, 8);
    (1..300).for_each(|seed| rig.expect(side, seed, 900));
    assert_eq!(rig.ended(side).unwrap().status(), Status::ConnectionReset);
    child.join();
}

#[apply(between_processes)]
fn a_killed_peer_ends_its_endpoint_and_no_other(subject: Subject, #[values(false, true)] flooded: bool) {
    let mut rig = Rig::impatient(subject);
    let (mut victim, doomed) = spawn(&mut rig, compute);
    let (mut survivor, spared) = spawn(&mut rig, compute);
    [doomed, spared].into_iter().for_each(|side| rig.expect(side, 0, 8));
    if flooded {
        rig.flood(doomed, Caps::MIN_SEND);
    }
    victim.kill();
    let error = rig.get("the loss", |rig| rig.nodes[doomed.node].loss(doomed.ep));
    // A fabric cannot tell a dead peer from a silent one.
    let timed_out = error.status() == Status::PeerTimeout && matches!(subject, Rc | Ud | UdLossy);
    assert!(error.status() == Status::ConnectionReset || timed_out, "{error:?}");
    rig.send(spared, 1, 100);
    echo(&mut rig, spared, &mut survivor);
}

#[apply(between_processes)]
fn a_peers_death_wakes_a_sleeper_that_used_no_cpu_meanwhile(subject: Subject) {
    Child::spawn(subject, |subject, _| {
        let mut rig = Rig::impatient(subject);
        rig.params.wakeup = true;
        let (mut child, side) = spawn(&mut rig, compute);
        rig.expect(side, 0, 8);
        let mut turns = 0;
        let before = usage::cpu_time();
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_secs(1));
                child.kill();
            });
            wakeup::sleep_until(&mut rig.nodes[0], |node| {
                turns += 1;
                node.loss(side.ep)
            });
        });
        let spent = usage::cpu_time() - before;
        assert!(turns < 500 && spent < Duration::from_millis(900), "{turns} turns and {spent:?} of CPU");
    })
    .join();
}

#[apply(between_processes)]
fn a_peer_that_computes_for_longer_than_the_timeout_is_not_dead(subject: Subject) {
    let mut rig = Rig::impatient(subject);
    let (mut child, side) = spawn(&mut rig, compute);
    rig.expect(side, 0, 8);
    rig.send(side, 1, 100);
    rig.flood(side, Caps::MIN_SEND);
    wait::keep(SHORT_TIMEOUT + Duration::from_secs(1), || _ = rig.round());
    echo(&mut rig, side, &mut child);
}

#[apply(between_processes)]
fn a_stopped_peer_is_not_dead(subject: Subject) {
    let mut rig = Rig::impatient(subject);
    let (mut child, side) = spawn(&mut rig, compute);
    rig.expect(side, 0, 8);
    child.stop();
    // On UD alone, a stop longer than the timeout counts as death if something is unacknowledged.
    let sends_first = !matches!(subject, Ud | UdLossy);
    if sends_first {
        rig.send(side, 1, 100);
    }
    wait::keep(SHORT_TIMEOUT + Duration::from_secs(1), || _ = rig.round());
    if !sends_first {
        rig.send(side, 1, 100);
    }
    child.resume();
    echo(&mut rig, side, &mut child);
}

#[rstest]
fn puts_and_gets_reach_another_process(#[values(Shm, Rc)] subject: Subject) {
    const LEN: usize = 300_000;
    let mut rig = Rig::new(subject);
    let (mut child, side) = spawn(&mut rig, |argument, parent| {
        let (mut rig, side) = join(argument);
        let region = rig.region(side, 1, LEN, Access::all());
        parent.send(&(region.remote(0).address, region.remote(0).key));
        parent.recv::<()>();
        pattern::check(2, LEN, &region.bytes());
    });
    let (address, key) = rig.get("the child's key", |_| child.try_recv());
    let ours = rig.region(side, 0, LEN, Access::all());
    let token = rma::get(&mut rig, side, ours.local(0, LEN), Remote { address, key }).unwrap();
    rig.finish(side, token).unwrap();
    pattern::check(1, LEN, &ours.bytes());
    ours.overwrite(2);
    rma::put(&mut rig, side, ours.local(0, LEN), Remote { address, key }).unwrap();
    rig.run(side, |ep, token| ep.flush(token)).unwrap();
    child.send(&());
    child.join();
}
