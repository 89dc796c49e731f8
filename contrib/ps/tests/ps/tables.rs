//! What the operations do to tables.

use std::thread;

use rstest::rstest;
use rucx_ps::rpc::ConnectionOptions;
use rucx_ps::{Client, Code, Deployment, Op};
use zerocopy::IntoBytes;

use crate::{Cluster, counter, get, model, spec};

#[rstest]
fn training_through_two_shards_gives_the_same_loss_as_in_one_process(#[values("sm", "tcp")] transport: &str) {
    let cluster = Cluster::start(transport, "");
    let sharded = model::train(&mut model::Sharded::new(cluster.client(1).0).unwrap()).unwrap();
    assert_eq!(sharded, model::train(&mut model::InProcess::default()).unwrap());
    assert!(sharded[sharded.len() - 1] < sharded[0] / 100.0, "{sharded:?}");
}

#[rstest]
fn rows_come_in_the_callers_order_with_zeros_for_missing_keys(
    #[values("sm", "tcp")] transport: &str,
    #[values("--direct-from 0", "--direct-from 1g", "--pollers 2 --payload-workers 2")] options: &str,
) {
    const DIMENSION: usize = 300;
    let cluster = Cluster::start(transport, options);
    let (mut client, table) = cluster.client(DIMENSION);
    let rows_of = |keys: &[u64]| -> Vec<f32> {
        keys.iter().flat_map(|&key| [if key < 2500 { key as f32 + 1.0 } else { 0.0 }; DIMENSION]).collect()
    };
    let stored: Vec<_> = (0..2500).collect();
    client.put(&table, &stored, &rows_of(&stored)).unwrap();
    let wanted: Vec<_> = (0..3000).chain((0..500).map(|it| it * 77 % 3000)).chain([5, 5, u64::MAX]).collect();
    assert!(get(&mut client, &table, &wanted) == rows_of(&wanted));
    assert!(get(&mut client, &table, &[]).is_empty());
    assert_eq!(counter(&mut client, "direct_responses") == 0, options == "--direct-from 1g");
    assert_eq!(counter(&mut client, "direct_fallbacks"), 0);
}

#[rstest]
fn a_row_is_never_returned_half_updated(#[values("sm", "tcp")] transport: &str) {
    const DIMENSION: usize = 4096;
    let cluster = Cluster::start(transport, "--pollers 2 --direct-from 0");
    let ((mut reader, table), (mut writer, _)) = (cluster.client(DIMENSION), cluster.client(DIMENSION));
    let (keys, gradients) = (cluster.keys_of(0, 8), vec![-1.0; 8 * DIMENSION]);
    thread::scope(|scope| {
        let updates = scope.spawn(|| (0..60).for_each(|_| writer.update(&table, &keys, &gradients).unwrap()));
        while !updates.is_finished() {
            let rows = get(&mut reader, &table, &keys);
            assert!(rows.chunks(DIMENSION).all(|row| row[1..] == row[..DIMENSION - 1]));
        }
    });
    assert!(get(&mut reader, &table, &keys).iter().all(|&value| value == 60.0));
}

#[test]
fn staged_gradients_apply_on_their_own_clients_commit_and_only_once() {
    let cluster = Cluster::start("sm", "");
    let ((mut client, table), (mut other, _)) = (cluster.client(2), cluster.client(2));
    client.update_keyed(&table, &[(1, [-1.0, -2.0]), (2, [-3.0, -4.0]), (1, [-1.0, -1.0])]).unwrap();
    client.stage(&table, &[1, 2], &[-10.0; 4]).unwrap();
    client.stage_keyed(&table, &[(2, [-100.0; 2])]).unwrap();
    other.stage(&table, &[1], &[-1000.0; 2]).unwrap();
    other.discard().unwrap();
    other.commit().unwrap();
    assert_eq!(get(&mut other, &table, &[1, 2]), [2.0, 3.0, 3.0, 4.0]);
    for _ in 0..2 {
        client.commit().unwrap();
        assert_eq!(get(&mut other, &table, &[1, 2]), [12.0, 13.0, 113.0, 114.0]);
    }
}

#[test]
fn at_the_memory_limit_a_request_changes_nothing_and_old_rows_still_work() {
    let cluster = Cluster::start("sm", "--memory-limit 2100k");
    let (mut client, table) = cluster.client(256);
    let keys = cluster.keys_of(0, 100);
    let error = client.put(&table, &keys, &[1.0; 25600]).unwrap_err();
    assert!(error.code() == Code::MemoryLimit && error.to_string().contains("--memory-limit"), "{error}");
    assert_eq!(client.stage(&table, &keys, &[1.0; 25600]).unwrap_err().code(), Code::MemoryLimit);
    assert_eq!(counter(&mut client, "rows"), 0);
    client.put(&table, &keys[..1], &[2.0; 256]).unwrap();
    assert_eq!(get(&mut client, &table, &keys[..1]), [2.0; 256]);
}

#[test]
fn bad_requests_get_a_status_that_says_why() {
    let cluster = Cluster::start("tcp", "");
    let (mut client, table) = cluster.client(2);
    assert_eq!(client.create_table(&spec(3)).unwrap_err().code(), Code::Conflict);
    assert_eq!(client.create_table(&spec(0)).unwrap_err().code(), Code::Invalid);
    assert_eq!(client.open_table("other").unwrap_err().code(), Code::NoTable);
    assert_eq!(client.put(&table, &[1], &[0.0; 3]).unwrap_err().code(), Code::Invalid);

    let (ours, theirs) = (cluster.keys_of(0, 1)[0], cluster.keys_of(1, 1)[0]);
    let mut ask = |op: u32, words: &[u64]| client.shards()[0].call(op, words.as_bytes()).unwrap_err().code();
    assert_eq!(ask(Op::Get as u32, &[0, 2, ours, theirs]), Code::WrongShard);
    assert_eq!(ask(Op::Get as u32, &[9, 1, ours]), Code::NoTable);
    assert_eq!(ask(Op::Get as u32, &[0, u64::MAX, ours]), Code::Malformed);
    assert_eq!(ask(Op::Put as u32, &[0, 1, ours]), Code::Malformed);
    assert_eq!(ask(Op::Scan as u32, &[0, 0]), Code::Malformed);
    assert_eq!(ask(Op::Scan as u32, &[0, 0, 1]), Code::Malformed);
    assert_eq!(ask(Op::Scan as u32, &[0, u64::MAX, 1]), Code::Malformed);
    assert_eq!(ask(99, &[]), Code::Malformed);
    assert_eq!(client.open_table("counts").unwrap().spec(), &spec(2));
}

#[test]
fn a_client_of_another_deployment_or_shard_map_is_refused_by_name() {
    let cluster = Cluster::start("tcp", "");
    let refusal = |id, shards| {
        let deployment = Deployment::new(id, shards).unwrap();
        let error = Client::connect(&cluster.context, &deployment, ConnectionOptions::default()).unwrap_err();
        (error.code(), error.to_string())
    };
    let shards = cluster.deployment.shards();
    let (code, message) = refusal("other", shards.to_vec());
    assert!(code == Code::Deployment && message.contains("deployment id"), "{message}");
    let (code, message) = refusal("default", vec![shards[1], shards[0]]);
    assert!(code == Code::ShardMap && message.contains("shard map"), "{message}");
    let (code, _) = refusal("default", vec![shards[0], ([127, 0, 0, 2], shards[1].port()).into()]);
    assert_eq!(code, Code::ShardMap);
}
