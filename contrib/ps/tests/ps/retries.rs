//! Updates and commits that fail on one shard: none is lost with a success, and none applies twice.

use rstest::rstest;
use rucx_ps::{Code, Op};

use crate::rig::Rig;
use crate::{Cluster, get, spec};

#[rstest]
fn an_update_that_a_shard_refused_half_way_applies_once_when_repeated(
    #[values("sm", "tcp")] transport: &str,
) {
    let mut rig = Rig::new(transport);
    for amount in [1.0, 10.0, 1.0] {
        rig.arm(Op::Update, 1, false, true);
        assert_eq!(rig.update(amount), Err(Code::MemoryLimit));
    }
    assert_eq!([100.0, 10.0, 1.0].map(|amount| rig.update(amount)), [Ok(()); 3]);
    assert_eq!(rig.values(), [111.0]);
    rig.update(1.0).unwrap();
    assert_eq!(rig.values(), [112.0]);
}

#[rstest]
fn an_update_that_timed_out_applies_once_whether_or_not_it_ran(
    #[values("sm", "tcp")] transport: &str,
    #[values(false, true)] fails: bool,
) {
    let mut rig = Rig::new(transport);
    rig.arm(Op::Update, 1, true, fails);
    assert_eq!([rig.update(1.0), rig.update(1.0)], [Err(Code::TimedOut); 2]);
    rig.resume();
    rig.update(1.0).unwrap();
    assert_eq!(rig.values(), [1.0]);
}

#[rstest]
#[case::overwritten(|rig: &mut Rig| rig.client.put(&rig.table, &rig.keys, &[0.0; Rig::KEYS]).unwrap(), &[1.0])]
#[case::other_rows_written(|rig: &mut Rig| rig.client.put(&rig.table, &[1 << 40], &[0.0]).unwrap(), &[1.0])]
#[case::reset(|rig: &mut Rig| rig.table = rig.client.reset_table(&spec(1)).unwrap(), &[1.0])]
#[case::forgotten(|rig: &mut Rig| rig.client.forget_failed_updates(), &[1.0, 2.0])]
fn a_failed_update_counts_only_while_its_effect_lasts(
    #[case] meanwhile: fn(&mut Rig),
    #[case] values: &[f32],
) {
    let mut rig = Rig::new("sm");
    rig.arm(Op::Update, 1, false, true);
    rig.update(1.0).unwrap_err();
    meanwhile(&mut rig);
    rig.update(1.0).unwrap();
    assert_eq!(rig.values(), values);
}

#[rstest]
fn an_update_that_a_death_cut_short_applies_once_after_the_restore(#[values("sm", "tcp")] transport: &str) {
    let mut cluster = Cluster::start(transport, "");
    let ((mut client, table), keys) = (cluster.client(1), cluster.pair());
    client.put(&table, &keys, &[5.0; 2]).unwrap();
    cluster.restart(1);
    client.update(&table, &keys, &[-1.0; 2]).unwrap_err();
    client.rejoin(1).unwrap();
    client.update(&table, &keys, &[-1.0; 2]).unwrap_err();
    let mut loader = client.restore_table(&spec(1)).unwrap();
    loader.put(&keys, &[5.0; 2]).unwrap();
    let table = loader.finish().unwrap();
    client.update(&table, &keys, &[-1.0; 2]).unwrap();
    assert_eq!(get(&mut client, &table, &keys), [6.0; 2]);
}

#[rstest]
fn a_commit_after_a_restart_fails_and_applies_nothing(
    #[values("sm", "tcp")] transport: &str,
    #[values(0, 1)] lost: usize,
) {
    let mut cluster = Cluster::start(transport, "");
    let ((mut client, table), keys) = (cluster.client(1), cluster.pair());
    client.stage(&table, &keys, &[-1.0; 2]).unwrap();
    cluster.restart(lost);
    assert_eq!(client.commit().unwrap_err().code(), Code::Epoch);
    client.rejoin(lost).unwrap();
    assert_eq!(client.commit().unwrap_err().code(), Code::Incomplete);
    assert_eq!(get(&mut client, &table, &[keys[1 - lost]]), [0.0]);
}

#[test]
fn staging_more_does_not_hide_what_a_rejoin_dropped() {
    let mut rig = Rig::new("sm");
    rig.stage().unwrap();
    rig.resume();
    rig.stage().unwrap();
    assert_eq!([rig.commit(), rig.commit()], [Err(Code::Incomplete); 2]);
    rig.client.discard().unwrap();
    assert_eq!([rig.stage(), rig.commit()], [Ok(()); 2]);
    assert_eq!(rig.values(), [1.0]);
}

#[rstest]
fn half_a_staging_is_not_committed_until_it_is_repeated(#[values(false, true)] rejoins: bool) {
    let mut rig = Rig::new("sm");
    rig.arm(Op::Stage, 1, false, true);
    assert_eq!([rig.stage(), rig.commit()], [Err(Code::MemoryLimit), Err(Code::Incomplete)]);
    if rejoins {
        rig.resume();
    }
    assert_eq!([rig.stage(), rig.commit()], [Ok(()); 2]);
    assert_eq!(rig.values(), [1.0]);
}

#[rstest]
fn a_commit_that_timed_out_succeeds_later_only_if_it_ran(
    #[values("sm", "tcp")] transport: &str,
    #[values(false, true)] fails: bool,
) {
    let mut rig = Rig::new(transport);
    rig.stage().unwrap();
    rig.arm(Op::Commit, 0, true, fails);
    assert_eq!((rig.commit(), rig.client.uncommitted()), (Err(Code::TimedOut), vec![1]));
    rig.resume();
    assert_eq!(rig.stage(), Err(Code::Incomplete));
    let expected = if fails { (Err(Code::Incomplete), vec![0.0, 1.0]) } else { (Ok(()), vec![1.0]) };
    assert_eq!((rig.commit(), rig.values()), expected);
}
