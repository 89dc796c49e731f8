//! Members that die, stop and come back.

use std::process::Stdio;
use std::thread;
use std::time::Duration;

use rstest::rstest;
use rucx_ps::rpc::{Caller, ConnectionOptions, Health, Liveness, Server, ServerOptions};
use rucx_ps::{Code, Coordinator, LocalShard, Phase, Registration, Report};
use rustix::process::{Pid, Signal, kill_process};

use crate::{ANY_PORT, Cluster, counter, eventually, get, map_of, ucx_ps};

#[rstest]
fn a_killed_client_turns_stale_then_dead_and_others_go_on(#[values("sm", "tcp")] transport: &str) {
    let cluster = Cluster::start(transport, "--stale-after 0.5 --dead-after 3");
    let ((mut client, table), (mut idle, _)) = (cluster.client(1), cluster.client(1));
    let slot_bytes = counter(&mut client, "slot_bytes");
    let bench = format!("bench --clients 1 --rows 100 --seconds 30 --shards {}", map_of(&cluster.deployment));
    let mut victim = ucx_ps(transport, &bench).stdout(Stdio::null()).spawn().unwrap();
    let mut updates = 0.0;
    let mut update_until = |name, holds: &dyn Fn(u64) -> bool| {
        eventually(|| {
            client.update(&table, &[1, 2, 3], &[-1.0; 3]).unwrap();
            updates += 1.0;
            holds(counter(&mut client, name))
        });
    };
    update_until("rows", &|rows| rows == 103);
    victim.kill().unwrap();
    victim.wait().unwrap();
    update_until("stale_clients", &|count| count > 0);
    update_until("dead_clients", &|count| count == 2);
    update_until("slot_bytes", &|bytes| bytes == slot_bytes);
    eventually(|| cluster.log.text().matches("is dead").count() == 2);
    // This one has made no call for longer than it takes to die.
    assert_eq!(get(&mut idle, &table, &[1, 2, 3]), [updates; 3]);
}

#[rstest]
fn a_killed_shard_costs_the_other_no_update_and_rejoins_under_a_new_epoch(
    #[values("sm", "tcp")] transport: &str,
) {
    let mut cluster = Cluster::start(transport, "");
    let ((mut client, table), (mut absent, _)) = (cluster.client(1), cluster.client(1));
    let keys = [cluster.keys_of(0, 1)[0], cluster.keys_of(1, 1)[0]];
    client.update(&table, &keys, &[-1.0; 2]).unwrap();
    let epoch = client.shards()[1].server_epoch();

    cluster.shards.pop();
    let error = client.update(&table, &keys, &[-1.0; 2]).unwrap_err();
    assert!(error.code() == Code::Unreachable && error.to_string().starts_with("shard 1"), "{error}");
    client.update(&table, &keys[..1], &[-1.0]).unwrap();

    let serve = format!("serve --shards - --shard 1 --listen {}", cluster.deployment.shards()[1]);
    let mut reborn = LocalShard::spawn(ucx_ps(transport, &serve)).unwrap();
    reborn.assign(&cluster.deployment).unwrap();
    let error = absent.update(&table, &keys[1..], &[-1.0]).unwrap_err();
    assert!(error.code() == Code::Epoch && error.to_string().contains("epoch"), "{error}");

    client.rejoin(1).unwrap();
    assert!(client.shards()[1].server_epoch() > epoch);
    assert_eq!(client.get(&table, &keys, &mut [0.0; 2]).unwrap_err().code(), Code::Epoch);
    assert_eq!(get(&mut client, &table, &keys[..1]), [3.0]);
}

#[test]
fn a_shard_that_was_stopped_does_not_take_its_clients_for_dead() {
    let cluster = Cluster::start("tcp", "--stale-after 1 --dead-after 4");
    let bench =
        format!("bench --clients 1 --rows 100 --seconds 300 --shards {}", map_of(&cluster.deployment));
    let mut worker = ucx_ps("tcp", &bench).stdout(Stdio::null()).spawn().unwrap();
    let (mut client, _) = cluster.client(1);
    eventually(|| counter(&mut client, "rows") == 100);
    let signal = |id: u32, signal| kill_process(Pid::from_raw(id as i32).unwrap(), signal).unwrap();
    // As when a whole job is suspended, and the shards wake first.
    let members = [cluster.shards[0].id(), cluster.shards[1].id(), worker.id()];
    members.iter().for_each(|&id| signal(id, Signal::STOP));
    thread::sleep(Duration::from_millis(4200));
    members[..2].iter().for_each(|&id| signal(id, Signal::CONT));
    let dead = counter(&mut client, "dead_clients") + counter(&mut client, "dead_clients");
    worker.kill().unwrap();
    worker.wait().unwrap();
    assert_eq!(dead, 0);
}

#[rstest]
fn sigterm_drains_and_exits_0(#[values("sm", "tcp")] transport: &str) {
    let mut cluster = Cluster::start(transport, "");
    let (mut client, _) = cluster.client(1);
    let call = client.shards()[1].start(rucx_ps::rpc::wire::STATS, 0, |_| ()).unwrap();
    // A flush proves that the request is committed, and leaves the response in its slot.
    client.shards()[1].endpoints().for_each(|endpoint| endpoint.flush().wait().unwrap());
    assert!(cluster.shards.remove(1).terminate().unwrap().success());
    assert!(!client.shards()[1].finish(call).unwrap().is_empty());
}

#[test]
fn the_coordinator_follows_each_shard_and_refuses_an_old_epoch() {
    let context = crate::context("tcp");
    let bound = Server::bind(&context, ANY_PORT.parse().unwrap()).unwrap();
    let address = bound.address();
    let Cluster { deployment, mut shards, .. } =
        Cluster::start("tcp", &format!("--coordinator {address} --epoch 7"));
    let liveness = Liveness { stale_after: Duration::from_secs(1), dead_after: Duration::from_secs(3) };
    let coordinator = Coordinator::new(&deployment, liveness);
    let _server = bound.serve(deployment.identity(), coordinator, ServerOptions::default()).unwrap();
    let caller = Caller::new(&context).unwrap();
    let mut watcher =
        Registration::open(&caller, address, &deployment, ConnectionOptions::default()).unwrap();
    let mut reaches = |shard: usize, phase, health| {
        eventually(|| watcher.roster().unwrap()[shard] == Some((Report { shard, epoch: 7, phase }, health)));
    };

    reaches(1, Phase::Ready, Health::Alive);
    shards.pop();
    reaches(1, Phase::Ready, Health::Stale);
    reaches(1, Phase::Ready, Health::Dead);
    reaches(0, Phase::Ready, Health::Alive);
    assert!(shards.remove(0).terminate().unwrap().success());
    assert_eq!(watcher.roster().unwrap()[0].unwrap().0.phase, Phase::Stopped);
    watcher.report(Report { shard: 1, epoch: 8, phase: Phase::Ready }).unwrap();
    let error = watcher.report(Report { shard: 1, epoch: 7, phase: Phase::Ready }).unwrap_err();
    assert_eq!(error.code(), Code::Replaced);

    let caller = Caller::new(&context).unwrap();
    let mut twin = Registration::open(&caller, address, &deployment, ConnectionOptions::default()).unwrap();
    for epoch in [8, 9] {
        watcher.take_over(Report { shard: 1, epoch: 8, phase: Phase::Ready }).unwrap();
        assert_eq!(
            twin.report(Report { shard: 1, epoch, phase: Phase::Ready }).unwrap_err().code(),
            Code::Duplicate
        );
    }
    eventually(|| twin.report(Report { shard: 1, epoch: 3, phase: Phase::Ready }).is_ok());
}
