//! Listing, scanning and dropping tables.

use std::collections::BTreeMap;

use rstest::rstest;
use rucx_ps::{Client, Code, Op, Page};
use rucx_test::assert_says;

use crate::rig::Rig;
use crate::{Cluster, Scratch, adagrad, bits, complaint_of, counter, dump, output_of, spec};

fn listing(client: &mut Client) -> Vec<(String, usize, bool)> {
    client.list_tables().unwrap().into_iter().map(|it| (it.spec.name, it.rows, it.is_whole)).collect()
}

#[test]
fn a_list_has_every_table_in_order_also_if_they_fill_many_slots() {
    let mut rig = Rig::new("sm");
    rig.update(1.0).unwrap();
    // These take the most room in JSON, and each but the last is the name just before the next.
    let names = (249..=255).map(|len| "\0".repeat(len));
    let mut expected: Vec<_> = names.map(|name| (name, 0, true)).collect();
    for (name, ..) in &expected {
        rig.client.create_table(&adagrad(name, 1)).unwrap();
    }
    expected.push(("counts".into(), Rig::KEYS, true));
    assert_eq!(listing(&mut rig.client), expected);
}

#[rstest]
fn a_scan_gives_each_row_once_with_its_state_and_a_loader_takes_its_pages(
    #[values("sm", "tcp")] transport: &str,
) {
    let Rig { client, keys, .. } = &mut Rig::new(transport);
    let table = client.create_table(&adagrad("items", 1)).unwrap();
    assert_eq!(client.scan(&table).unwrap().count(), 0);
    client.put(&table, keys, &Vec::from_iter(keys.iter().map(|&key| key as f32))).unwrap();
    client.update(&table, keys, &[3.0; Rig::KEYS]).unwrap();
    let expected = BTreeMap::from_iter(keys.iter().map(|&key| (key, bits(&[key as f32 - 0.375, 9.0]))));
    assert!(dump(client, "items") == expected);

    let pages: Vec<Page> = client.scan(&table).unwrap().collect::<Result<_, _>>().unwrap();
    assert!(pages.len() > 4);
    let mut loader = client.reload_table(&adagrad("copy", 1)).unwrap();
    assert_says(&loader.put_page(&Page { state: vec![], ..pages[0].clone() }).unwrap_err(), &["state"]);
    assert_eq!(loader.finish().unwrap_err().code(), Code::Invalid);
    let mut loader = client.reload_table(&adagrad("copy", 1)).unwrap();
    pages.iter().for_each(|page| loader.put_page(page).unwrap());
    loader.finish().unwrap();
    assert!(dump(client, "copy") == expected);
}

#[test]
fn a_scan_leaves_out_later_rows_and_fails_if_its_table_is_reset() {
    let cluster = Cluster::start("sm", "");
    let ((mut client, table), mut other, keys) = (cluster.client(1), cluster.connect(), cluster.pair());
    client.put(&table, &keys, &[1.0; 2]).unwrap();
    let scan = client.scan(&table).unwrap();
    other.put(&table, &cluster.keys_of(1, 50), &[2.0; 50]).unwrap();
    assert_eq!(Vec::from_iter(scan.flat_map(|page| page.unwrap().keys)), keys);

    let mut scan = client.scan(&table).unwrap();
    other.reset_table(&spec(1)).unwrap();
    assert_eq!(scan.next().unwrap().unwrap_err().code(), Code::NoTable);
    assert!(scan.next().is_none());
    assert_eq!(client.scan(&table).unwrap_err().code(), Code::NoTable);
}

#[test]
fn a_drop_frees_a_tables_memory_and_ends_its_handles_and_staged_gradients() {
    let mut cluster = Cluster::start("sm", "");
    let ((mut client, table), keys) = (cluster.client(1), cluster.pair());
    client.put(&table, &keys, &[5.0; 2]).unwrap();
    client.stage(&table, &keys, &[-1.0; 2]).unwrap();
    client.drop_table("counts").unwrap();
    assert_eq!(client.drop_table("counts").unwrap_err().code(), Code::NoTable);
    assert_eq!(client.commit().unwrap_err().code(), Code::Incomplete);
    client.discard().unwrap();
    assert_eq!((listing(&mut client), counter(&mut client, "memory_bytes")), (vec![], 0));

    let new = client.create_table(&spec(2)).unwrap();
    assert_eq!(client.put(&table, &keys, &[5.0; 2]).unwrap_err().code(), Code::NoTable);
    client.put(&new, &keys, &[5.0; 4]).unwrap();
    cluster.restart(0);
    client.rejoin(0).unwrap();
    assert_eq!(listing(&mut client), [("counts".into(), 1, false)]);
    client.drop_table("counts").unwrap();
    assert_eq!(counter(&mut client, "memory_bytes"), 0);
}

#[rstest]
fn a_drop_that_fails_half_way_never_passes_for_a_new_table(#[values(Op::Replace, Op::Drop)] op: Op) {
    let mut rig = Rig::new("sm");
    rig.update(1.0).unwrap();
    rig.arm(op, 0, false, true);
    assert_says(&rig.client.drop_table("counts").unwrap_err(), &["shard 1"]);
    assert_says(&rig.client.create_table(&spec(1)).unwrap_err(), &["drop of it has not finished"]);
    rig.client.drop_table("counts").unwrap();
    assert_eq!(listing(&mut rig.client), []);
}

#[test]
fn the_commands_list_scan_and_drop_and_a_scan_reads_back_exactly() {
    const NAME: &str = "a\n\u{1b}[2Jb";
    let cluster = Cluster::of(1, "tcp", "");
    let mut client = cluster.connect();
    let table = client.create_table(&adagrad(NAME, 2)).unwrap();
    client.put(&table, &[u64::MAX, 1], &[1e-45, -0.0, 0.1, f32::MAX]).unwrap();
    let before = dump(&mut client, NAME);
    let run = |arguments| output_of(cluster.command(arguments).args(["--table", NAME]));
    let list = output_of(&mut cluster.command("list"));
    assert_eq!(
        Vec::from_iter(list.split_whitespace().skip(5)),
        ["2", "2", "adagrad,rate=0.5,epsilon=1.0", "whole", r#""a\n\u{1b}[2Jb""#]
    );
    let rows = Scratch::new(run("scan"));
    output_of(cluster.command("reset").args(["--table", NAME, "--rows"]).arg(&rows.0));
    assert_eq!(dump(&mut client, NAME), before);

    let table = client.reset_table(table.spec()).unwrap();
    client.update(&table, &[7], &[3.0, 0.0]).unwrap();
    assert_eq!(run("scan --state"), "7 -0.375 0.0 9.0 0.0\n");
    assert!(!(run("drop") + &cluster.log.text()).contains('\u{1b}'));
    assert_says(&complaint_of(&mut cluster.command("scan --table other")), &["no table \"other\""]);
    assert_eq!(listing(&mut client), []);
}
