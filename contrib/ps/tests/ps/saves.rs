//! Saving and restoring: training goes on as if unbroken, and a failure costs neither the last save nor a table.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::thread;

use rstest::rstest;
use rucx_ps::rpc::Rows;
use rucx_ps::{Client, Code, Op, Result, Save};
use rucx_test::assert_says;
use tempfile::TempDir;

use crate::rig::Rig;
use crate::{Cluster, adagrad, complaint_of, context, dump, get, map_of, output_of, spec, ucx_ps};

const DIMENSION: usize = 4;

/// An empty folder, and a path in it.
fn place() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    (folder, path)
}

/// Each step has keys of its own, and gradients that depend on the rows of both tables.
fn train(client: &mut Client, steps: Range<u64>) -> Result<()> {
    let (items, counts) =
        (client.create_table(&adagrad("items", DIMENSION))?, client.create_table(&spec(1))?);
    for step in steps {
        let keys = Vec::from_iter((0..100).map(|index| (step * 7919 + index * index) % (200 + 20 * step)));
        let (rows, seen) = (get(client, &items, &keys), get(client, &counts, &keys));
        let slope = |(at, weight): (usize, &f32)| weight - (at as f32 + seen[at / DIMENSION]).sin();
        client.update(&items, &keys, &Vec::from_iter(rows.iter().enumerate().map(slope)))?;
        client.update(&counts, &keys, &[-1.0; 100])?;
    }
    Ok(())
}

fn model(client: &mut Client) -> impl PartialEq + use<> {
    ["items", "counts"].map(|name| dump(client, name))
}

#[rstest]
fn training_that_is_saved_loses_a_shard_and_is_restored_ends_as_if_unbroken(
    #[values("sm", "tcp")] transport: &str,
) {
    let (mut cluster, (_folder, path)) = (Cluster::start(transport, ""), place());
    let mut client = cluster.connect();
    train(&mut client, 0..12).unwrap();
    let unbroken = model(&mut client);
    ["items", "counts"].into_iter().for_each(|name| client.drop_table(name).unwrap());

    train(&mut client, 0..6).unwrap();
    assert!(client.save(&path).unwrap().is_snapshot());
    train(&mut client, 6..9).unwrap();
    cluster.restart(1);
    client.rejoin(1).unwrap();
    assert_eq!(train(&mut client, 9..12).unwrap_err().code(), Code::Incomplete);
    assert_eq!(client.save(&path).unwrap_err().code(), Code::Incomplete);

    let others = [1, 3].map(|count| Cluster::of(count, transport, ""));
    for mut client in [client, others[0].connect(), others[1].connect()] {
        client.restore(&Save::open(&path).unwrap()).unwrap();
        assert!(model(&mut client) != unbroken);
        train(&mut client, 6..12).unwrap();
        assert!(model(&mut client) == unbroken);
    }
}

#[test]
fn a_save_that_fails_or_is_killed_leaves_the_earlier_one() {
    let (mut rig, (folder, path)) = (Rig::new("tcp"), place());
    rig.update(1.0).unwrap();
    rig.client.save(&path).unwrap();
    let earlier = fs::read(&path).unwrap();
    rig.update(1.0).unwrap();

    rig.arm(Op::Scan, 1, false, true);
    assert_says(&rig.client.save(&path).unwrap_err(), &["model.safetensors", "\"counts\"", "shard 1"]);
    assert_eq!(rig.client.save_tables(&path, &["counts", "other"]).unwrap_err().code(), Code::NoTable);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

    rig.arm(Op::Scan, 0, true, false);
    let save = format!("save --shards {} --to", map_of(&rig.deployment));
    let mut saver = ucx_ps("tcp", &save).arg(&path).spawn().unwrap();
    rig.await_fault();
    saver.kill().unwrap();
    saver.wait().unwrap();
    rig.release();

    rig.client.drop_table("counts").unwrap();
    assert_says(&rig.client.save(&path).unwrap_err(), &["no tables"]);
    assert!(fs::read(&path).unwrap() == earlier);
}

#[test]
fn a_save_during_which_a_row_is_written_says_so() {
    let (mut rig, (_folder, path)) = (Rig::new("sm"), place());
    rig.update(1.0).unwrap();
    let mut saver = Client::connect(&context("sm"), &rig.deployment, Default::default()).unwrap();
    let key = (0..).find(|&key| rig.deployment.shard_of(key) == 0).unwrap();
    rig.arm(Op::Scan, 0, true, false);
    thread::scope(|scope| {
        scope.spawn(|| saver.save(&path).unwrap());
        rig.await_fault();
        rig.client.put(&rig.table, &[key], &[9.0]).unwrap();
        rig.release();
    });
    let save = Save::open(&path).unwrap();
    assert!(!save.is_snapshot());
    assert_eq!(rig.client.restore(&save).unwrap(), [Rig::KEYS]);
    rig.table = rig.client.open_table("counts").unwrap();
    assert_eq!(rig.values(), [1.0]);
}

#[test]
fn a_save_follows_a_link_keeps_permissions_and_replaces_only_a_file() {
    let (mut rig, (folder, path)) = (Rig::new("sm"), place());
    let [link, socket, astray] = ["link", "socket", "no/folder"].map(|name| folder.path().join(name));
    symlink(&path, &link).unwrap();
    assert_says(&rig.client.save(&link).unwrap_err(), &["a link"]);
    let first = rig.client.save(&path).unwrap();
    fs::set_permissions(&path, PermissionsExt::from_mode(0o640)).unwrap();
    rig.update(1.0).unwrap();
    rig.client.save(&link).unwrap();
    assert_eq!(Save::open(&path).unwrap().tables()[0].rows, Rig::KEYS);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(rig.client.restore(&first).unwrap(), [0]);

    let _listener = UnixListener::bind(&socket).unwrap();
    assert_says(&rig.client.save(&socket).unwrap_err(), &["not a regular file"]);
    assert_says(&rig.client.save(&folder).unwrap_err(), &["not a regular file"]);
    assert_says(&rig.client.save(folder.path().join("new/")).unwrap_err(), &["a directory"]);
    assert_says(&rig.client.save(&astray).unwrap_err(), &["no/folder", "No such file"]);
}

#[test]
fn a_refused_restore_changes_nothing() {
    let (large, (folder, path)) = (Cluster::of(1, "sm", ""), place());
    let (mut source, too_large) = (large.connect(), folder.path().join("large"));
    train(&mut source, 0..3).unwrap();
    let save = source.save(&path).unwrap();
    let expected = model(&mut source);
    train(&mut source, 3..6).unwrap();
    let too_large = source.save(too_large).unwrap();

    // There is just room for the first save.
    let rows = Vec::from_iter(save.tables().iter().map(|table| table.rows));
    let limit = 2 * Rows::CHUNK + rows[0] * (4 + 48) + rows[1] * (8 * DIMENSION + 48);
    let cluster = Cluster::of(1, "sm", &format!("--memory-limit {limit}"));
    let mut client = cluster.connect();
    client.create_table(&adagrad("items", 1)).unwrap();
    assert_says(
        &client.restore(&save).unwrap_err(),
        &["nothing was restored", "dimension 1", "drop it first"],
    );
    assert_eq!(client.list_tables().unwrap().len(), 1);
    client.drop_table("items").unwrap();

    train(&mut client, 0..1).unwrap();
    let (before, table) = (model(&mut client), client.open_table("counts").unwrap());
    assert_says(
        &client.restore(&too_large).unwrap_err(),
        &["nothing was restored", "shard 0", "--memory-limit"],
    );
    let (file, end) = (File::options().write(true).open(&path).unwrap(), fs::read(&path).unwrap());
    file.write_all_at(&[!end[end.len() - 1]], end.len() as u64 - 1).unwrap();
    assert_eq!(client.restore(&save).unwrap_err().code(), Code::Damaged);
    assert!(model(&mut client) == before && client.scan(&table).is_ok());

    file.write_all_at(&end, 0).unwrap();
    client.restore(&save).unwrap();
    assert!(model(&mut client) == expected);
}

#[test]
fn a_restore_that_fails_half_way_leaves_its_tables_incomplete_until_it_is_repeated() {
    let (mut rig, (_folder, path)) = (Rig::new("sm"), place());
    train(&mut rig.client, 0..2).unwrap();
    let (save, expected) = (rig.client.save(&path).unwrap(), model(&mut rig.client));
    rig.arm(Op::Load, 0, false, true);
    assert_says(&rig.client.restore(&save).unwrap_err(), &["has not finished", "shard 1"]);
    assert_eq!(Vec::from_iter(rig.client.list_tables().unwrap().iter().map(|it| it.is_whole)), [false; 2]);
    rig.client.restore(&save).unwrap();
    assert!(model(&mut rig.client) == expected);
}

#[test]
fn the_commands_save_and_restore_chosen_tables_lost_parts_and_rows_of_any_length() {
    const WIDE: usize = 40_000;
    let (mut cluster, (_folder, path)) = (Cluster::start("tcp", ""), place());
    let ((mut client, counts), keys) = (cluster.client(1), cluster.pair());
    let wide = client.create_table(&adagrad("wide", WIDE)).unwrap();
    client.update(&wide, &keys[1..], &[3.0; WIDE]).unwrap();
    client.put(&counts, &keys, &[1.0; 2]).unwrap();
    assert_says(&client.save(&path).unwrap_err(), &["\"wide\"", "shape.capacity"]);
    assert!(!output_of(cluster.command("save --table counts").arg("--to").arg(&path)).contains("wide"));
    assert_says(&output_of(cluster.command("save").arg("--to").arg(&path)), &["\"counts\"", "\"wide\""]);
    client.put(&counts, &keys, &[2.0; 2]).unwrap();
    cluster.restart(1);
    client.rejoin(1).unwrap();

    let restore =
        |options| output_of(cluster.command(&format!("restore {options}")).arg("--from").arg(&path));
    assert_eq!(restore("--lost-only --table counts"), "table \"counts\" is whole; 1 rows were written\n");
    let counts = client.open_table("counts").unwrap();
    assert_eq!(get(&mut client, &counts, &keys), [2.0, 1.0]);
    assert_eq!(client.open_table("wide").unwrap_err().code(), Code::Incomplete);
    restore("");
    let [counts, wide] = ["counts", "wide"].map(|name| client.open_table(name).unwrap());
    assert_eq!(get(&mut client, &counts, &keys), [1.0; 2]);
    assert!(get(&mut client, &wide, &keys[1..]) == [-0.375; WIDE]);
    assert_says(&complaint_of(cluster.command("reset --table counts").arg("--rows").arg(&path)), &["--from"]);
}
