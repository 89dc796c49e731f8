//! Shards and coordinators that are started again, by mistake or after a death.

use std::process::Command;

use rstest::rstest;
use rucx_ps::rpc::{Caller, ConnectionOptions};
use rucx_ps::{Deployment, LocalShard, Phase, Registration, Report};
use rucx_test::assert_says;
use rustix::process::{Pid, Signal, kill_process};

use crate::{ANY_PORT, Cluster, Scratch, complaint_of, eventually, get, map_of, ucx_ps};

/// A cluster whose shards have reported to a coordinator.
struct Rig {
    cluster: Cluster,
    coordinator: LocalShard,
    log: Scratch,
}

impl Rig {
    fn new(liveness: &str) -> Self {
        let log = Scratch::new("");
        let coordinate = ucx_ps("tcp", &format!("coordinate --shards - --listen {ANY_PORT} {liveness}"));
        let mut coordinator = LocalShard::spawn(log.catch(coordinate)).unwrap();
        let cluster = Cluster::start("tcp", &format!("--coordinator {}", coordinator.address()));
        coordinator.assign(&cluster.deployment).unwrap();
        let rig = Self { cluster, coordinator, log };
        eventually(|| {
            rig.registration()
                .roster()
                .unwrap()
                .iter()
                .all(|it| it.is_some_and(|it| it.0.phase == Phase::Ready))
        });
        rig
    }

    fn registration(&self) -> Registration {
        let Cluster { context, deployment, .. } = &self.cluster;
        let caller = Caller::new(context).unwrap();
        Registration::open(&caller, self.coordinator.address(), deployment, ConnectionOptions::default())
            .unwrap()
    }

    fn epoch(&self) -> u64 {
        self.registration().roster().unwrap()[1].unwrap().0.epoch
    }
}

fn second_start(cluster: &Cluster, options: &str) -> Command {
    ucx_ps(
        "tcp",
        &format!("serve --shards {} --shard 1 {} {options}", map_of(&cluster.deployment), cluster.options),
    )
}

#[rstest]
fn a_second_start_fails_and_leaves_the_first_alone(
    #[values(false, true)] has_coordinator: bool,
    #[values("", "--listen 127.0.0.1:0")] options: &str,
) {
    let (rig, alone) =
        (has_coordinator.then(|| Rig::new("")), (!has_coordinator).then(|| Cluster::start("tcp", "")));
    let cluster = rig.as_ref().map(|rig| &rig.cluster).or(alone.as_ref()).unwrap();
    let (mut client, table) = cluster.client(1);
    client.put(&table, &cluster.pair(), &[5.0; 2]).unwrap();
    assert_says(&complaint_of(&mut second_start(cluster, options)), &["cannot start shard 1", "already"]);
    assert_eq!(get(&mut client, &table, &cluster.pair()), [5.0; 2]);
    assert!(rig.is_none_or(|rig| rig.epoch() == client.shards()[1].server_epoch()));
}

#[test]
fn the_coordinator_refuses_a_second_start_that_cannot_reach_the_first() {
    let rig = Rig::new("--stale-after 60 --dead-after 60");
    let (epoch, first) = (rig.epoch(), Pid::from_raw(rig.cluster.shards[1].id() as i32).unwrap());
    kill_process(first, Signal::STOP).unwrap();
    let complaint = complaint_of(&mut second_start(&rig.cluster, "--listen 127.0.0.1:0 --stale-after 0.2"));
    kill_process(first, Signal::CONT).unwrap();
    assert_says(&complaint, &["coordinator refuses", "shard 1 is running already"]);
    assert_says(&rig.log.text(), &["refused a shard's report"]);
    assert_eq!(rig.epoch(), epoch);
}

#[test]
fn a_restart_gets_its_place_at_once_and_is_logged() {
    let mut rig = Rig::new("--stale-after 60 --dead-after 60");
    // As if the clock had been set back.
    rig.cluster.options += " --epoch 1";
    rig.cluster.restart(1);
    assert_eq!((rig.cluster.connect().shards()[1].server_epoch(), rig.epoch()), (1, 1));
    assert_says(&rig.log.text(), &["shard 1 has restarted in epoch 1"]);
}

#[test]
fn a_death_is_logged_and_a_restart_behind_another_address_waits_for_it() {
    let mut rig = Rig::new("--stale-after 1 --dead-after 1.5");
    rig.cluster.shards.pop();
    let reborn = LocalShard::spawn(second_start(&rig.cluster, "--listen 127.0.0.1:0 --epoch 1")).unwrap();
    eventually(|| rig.epoch() == 1);
    drop(reborn);
    eventually(|| rig.log.text().contains("shard 1 is dead"));
}

#[test]
fn a_shard_that_serves_outlives_every_refusal_of_the_coordinators() {
    let rig = Rig::new("--stale-after 1");
    let (mut client, table) = rig.cluster.client(1);
    client.put(&table, &rig.cluster.pair(), &[5.0; 2]).unwrap();
    let mut usurper = rig.registration();
    eventually(|| {
        usurper.take_over(Report { shard: 1, epoch: u64::MAX, phase: Phase::Ready }).unwrap();
        rig.cluster.log.text().contains("epoch mismatch")
    });

    let Rig { cluster, coordinator, .. } = rig;
    let coordinate = format!("coordinate --shards - --deployment other --listen {}", coordinator.address());
    drop((usurper, coordinator));
    let mut wrong = LocalShard::spawn(ucx_ps("tcp", &coordinate)).unwrap();
    wrong.assign(&Deployment::new("other", cluster.deployment.shards().to_vec()).unwrap()).unwrap();
    eventually(|| cluster.log.text().matches("deployment id mismatch").count() >= 2);
    assert_eq!(get(&mut client, &table, &cluster.pair()), [5.0; 2]);
    assert!(cluster.shards.into_iter().all(|shard| shard.terminate().unwrap().success()));
}
