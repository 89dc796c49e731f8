//! Tables that have lost a shard's part, and how they are made whole.

use std::sync::Barrier;
use std::thread;

use rstest::rstest;
use rucx_ps::{Client, Code, Optimizer, TableSpec};
use rucx_test::assert_says;

use crate::{Cluster, Scratch, complaint_of, counter, get, map_of, output_of, spec, ucx_ps};

/// A cluster whose table had 5 for both keys, before shard `lost` restarted.
fn damaged(transport: &str, lost: usize) -> Cluster {
    // The same epoch again must not pass for the same run.
    let mut cluster = Cluster::start(transport, "--epoch 7");
    let (mut client, table) = cluster.client(1);
    client.put(&table, &cluster.pair(), &[5.0; 2]).unwrap();
    drop(client);
    cluster.restart(lost);
    cluster
}

#[track_caller]
fn assert_incomplete(client: &mut Client) {
    assert_eq!(client.create_table(&spec(1)).unwrap_err().code(), Code::Incomplete);
    assert_eq!(client.open_table("counts").unwrap_err().code(), Code::Incomplete);
}

fn rows(cluster: &Cluster) -> Vec<f32> {
    let (mut client, table) = cluster.client(1);
    get(&mut client, &table, &cluster.pair())
}

#[rstest]
fn a_table_that_lost_a_part_fails_until_it_is_restored(
    #[values("sm", "tcp")] transport: &str,
    #[values(0, 1)] lost: usize,
) {
    let cluster = damaged(transport, lost);
    let (mut client, mut other) = (cluster.connect(), cluster.connect());
    assert_says(&client.create_table(&spec(1)).unwrap_err(), &[&format!("shard {lost} has lost"), "restore"]);
    assert_incomplete(&mut other);
    assert_says(&cluster.log.text(), &["another shard has restarted"]);
    other.create_table(&TableSpec::new("new", 1, Optimizer::Sgd { rate: 1.0 })).unwrap();
    assert_eq!(client.restore_table(&spec(2)).unwrap_err().code(), Code::Conflict);

    let mut loader = client.restore_table(&spec(1)).unwrap();
    loader.put(&cluster.pair(), &[4.0; 2]).unwrap();
    assert_incomplete(&mut other);
    loader.finish().unwrap();
    assert_eq!(rows(&cluster), [0, 1].map(|shard| if shard == lost { 4.0 } else { 5.0 }));
}

#[test]
fn a_restore_that_is_dropped_fails_or_is_overtaken_leaves_the_table_incomplete() {
    let cluster = damaged("sm", 1);
    let (mut client, mut other, keys) = (cluster.connect(), cluster.connect(), cluster.pair());
    drop(client.restore_table(&spec(1)).unwrap());
    assert_incomplete(&mut other);

    let mut loader = client.restore_table(&spec(1)).unwrap();
    loader.put(&keys, &[4.0]).unwrap_err();
    assert_eq!(loader.finish().unwrap_err().code(), Code::Invalid);
    assert_incomplete(&mut other);

    let mut first = client.restore_table(&spec(1)).unwrap();
    first.put(&keys, &[4.0; 2]).unwrap();
    drop(other.restore_table(&spec(1)).unwrap());
    assert_eq!(first.finish().unwrap_err().code(), Code::Conflict);
    assert_incomplete(&mut other);
}

#[test]
fn a_reset_empties_every_shard_and_ends_old_handles_and_staged_gradients() {
    let cluster = Cluster::start("sm", "");
    let ((mut old, table), mut client, keys) = (cluster.client(1), cluster.connect(), cluster.pair());
    let empty = counter(&mut client, "memory_bytes");
    old.put(&table, &keys, &[5.0; 2]).unwrap();
    old.stage(&table, &keys, &[-1.0; 2]).unwrap();
    drop(client.reload_table(&spec(1)).unwrap());
    assert_incomplete(&mut old);
    client.reset_table(&spec(1)).unwrap();

    assert_eq!(old.get(&table, &keys, &mut [0.0; 2]).unwrap_err().code(), Code::NoTable);
    assert_eq!(old.commit().unwrap_err().code(), Code::Incomplete);
    old.discard().unwrap();
    assert_eq!((rows(&cluster), counter(&mut client, "memory_bytes")), (vec![0.0; 2], empty));
}

#[test]
fn an_old_handle_never_names_a_restarted_shards_new_table() {
    let mut cluster = Cluster::start("tcp", "--epoch 7");
    let (mut old, table) = cluster.client(1);
    cluster.restart(1);
    cluster.connect().create_table(&TableSpec::new("new", 1, Optimizer::Sgd { rate: 1.0 })).unwrap();
    old.rejoin(1).unwrap();
    assert_eq!(old.get(&table, &cluster.pair(), &mut [0.0; 2]).unwrap_err().code(), Code::Epoch);
}

#[rstest]
fn workers_that_create_tables_at_the_same_moment_all_succeed(#[values("sm", "tcp")] transport: &str) {
    const WORKERS: usize = 4;
    let cluster = Cluster::start(transport, "--pollers 2");
    let (start, keys) = (Barrier::new(WORKERS), cluster.pair());
    let work = |mut client: Client| {
        let outcomes = (0..10).map(|name| {
            start.wait();
            let table =
                client.create_table(&TableSpec::new(name.to_string(), 1, Optimizer::Sgd { rate: 1.0 }))?;
            client.update(&table, &keys, &[-1.0; 2])
        });
        outcomes.collect::<Vec<_>>().into_iter().for_each(Result::unwrap);
    };
    let clients = [(); WORKERS].map(|()| cluster.connect());
    thread::scope(|scope| clients.into_iter().for_each(|client| _ = scope.spawn(|| work(client))));
    let mut client = cluster.connect();
    for name in 0..10 {
        let table = client.open_table(&name.to_string()).unwrap();
        assert_eq!(get(&mut client, &table, &keys), [WORKERS as f32; 2]);
    }
}

#[test]
fn the_command_restores_and_resets_and_a_bad_file_changes_nothing() {
    let cluster = damaged("tcp", 1);
    let [first, second] = cluster.pair();
    let command = |verb: &str, rows: Option<&Scratch>| {
        let mut command =
            ucx_ps("tcp", &format!("{verb} --shards {} --table counts", map_of(&cluster.deployment)));
        rows.iter().for_each(|file| _ = command.arg("--rows").arg(&file.0));
        command
    };
    let good = Scratch::new(format!("\u{feff}{first} 1.5\r\n\n{second},2.5"));
    let bad = Scratch::new(format!("{first} 1\n{second} 1 2\n"));
    assert_says(&complaint_of(&mut command("reset", Some(&bad))), &["line 2"]);
    assert_says(&output_of(&mut command("restore", Some(&good))), &["1 rows"]);
    assert_eq!(rows(&cluster), [5.0, 2.5]);
    output_of(&mut command("reset", Some(&good)));
    assert_eq!(rows(&cluster), [1.5, 2.5]);
    output_of(&mut command("reset", None));
    assert_eq!(rows(&cluster), [0.0; 2]);
}
