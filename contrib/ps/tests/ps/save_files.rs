//! The format of a save: what older releases wrote, what safetensors reads, and what is refused.

use std::collections::BTreeMap;
use std::fs;

use rucx_ps::{Code, Optimizer, Save, TableSpec};
use rucx_test::assert_says;
use safetensors::{Dtype, SafeTensors};
use zerocopy::IntoBytes;

use crate::{Cluster, Scratch, adagrad, bits, complaint_of, dump, output_of, ucx_ps};

/// Users have files like this one, so it stays as it is when the format changes.
const VERSION_1: &[u8] = include_bytes!("version-1.safetensors");

fn refusal(bytes: &[u8]) -> rucx_ps::Error {
    Save::open(&Scratch::new(bytes).0).and_then(|save| save.verify()).unwrap_err()
}

fn replaced(old: &str, new: &str) -> Vec<u8> {
    let at = VERSION_1.windows(old.len()).position(|it| it == old.as_bytes()).unwrap();
    [&VERSION_1[..at], new.as_bytes(), &VERSION_1[at + old.len()..]].concat()
}

#[test]
fn a_save_of_version_1_restores() {
    let (cluster, file) = (Cluster::of(3, "sm", ""), Scratch::new(VERSION_1));
    let mut client = cluster.connect();
    assert_eq!(client.restore(&Save::open(&file.0).unwrap()).unwrap(), [1, 2]);
    let specs = Vec::from_iter(client.list_tables().unwrap().into_iter().map(|table| table.spec));
    assert_eq!(specs, [TableSpec::new("bias", 1, Optimizer::Sgd { rate: 0.1 }), adagrad("items", 2)]);
    assert_eq!(dump(&mut client, "bias"), BTreeMap::from([(7, bits(&[1.5]))]));
    let items = [(1, bits(&[0.625, 2.25, 9.0, 1.0])), (u64::MAX, bits(&[-0.0, f32::INFINITY, 0.0, 0.0]))];
    assert_eq!(dump(&mut client, "items"), BTreeMap::from(items));
}

#[test]
fn safetensors_reads_a_save_whatever_its_tables_are_called() {
    const NAMES: [&str; 5] = ["../up", "__metadata__", "a", "a/rows", "\"\\\n\0é"];
    let (cluster, folder) = (Cluster::of(1, "sm", ""), tempfile::tempdir().unwrap());
    let (mut client, path) = (cluster.connect(), folder.path().join("save"));
    for (key, name) in (0..).zip(NAMES) {
        let table = client.create_table(&adagrad(name, 1)).unwrap();
        client.update(&table, &[key], &[3.0]).unwrap();
    }
    client.create_table(&adagrad("empty", 3)).unwrap();
    client.save(&path).unwrap();

    let bytes = fs::read(&path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    for (key, name) in (0u64..).zip(NAMES) {
        let [keys, rows, state] =
            ["keys", "rows", "state"].map(|it| tensors.tensor(&format!("{name}/{it}")).unwrap());
        assert_eq!((keys.dtype(), keys.shape(), keys.data()), (Dtype::U64, &[1][..], key.as_bytes()));
        assert_eq!(
            (rows.dtype(), rows.shape(), rows.data()),
            (Dtype::F32, &[1, 1][..], (-0.375f32).as_bytes())
        );
        assert_eq!(state.data(), 9f32.as_bytes());
    }
    assert_eq!(tensors.tensor("empty/rows").unwrap().shape(), [0, 3]);
    let tables = client.list_tables().unwrap();
    tables.iter().for_each(|table| client.drop_table(&table.spec.name).unwrap());
    client.restore(&Save::open(&path).unwrap()).unwrap();
    assert_eq!(client.list_tables().unwrap(), tables);
}

#[test]
fn a_save_with_any_byte_changed_or_of_another_length_is_refused() {
    for at in 0..VERSION_1.len() {
        let mut bytes = VERSION_1.to_vec();
        bytes[at] ^= 1 << (at % 8);
        let error = refusal(&bytes);
        assert!(error.code() == Code::Damaged || error.to_string().contains("has version"), "{at}: {error}");
        assert_eq!(refusal(&VERSION_1[..at]).code(), Code::Damaged, "{at}");
    }
    assert_says(&refusal(&[VERSION_1, &[0]].concat()), &["should have"]);
}

#[test]
fn a_refusal_names_its_cause() {
    assert_says(
        &refusal(&replaced(r#""version":"1""#, r#""version":"2""#)),
        &["version \"2\"", "reads version 1"],
    );
    assert_says(&refusal(&replaced("rucx-ps", "pytorch")), &["not a save of tables"]);
    assert_says(&refusal(&replaced("0.5", "0.7")), &["manifest", "checksum"]);
    assert_says(&refusal(&replaced("U64", "I64")), &["bias/keys"]);
    assert_says(&refusal(b"1 0.5 0.25\n2 1.5 2.5\n"), &["not a save"]);
    assert_says(&Save::open("/").unwrap_err(), &["not a regular file"]);

    let (good, bad) =
        (Scratch::new(VERSION_1), Scratch::new([&VERSION_1[..VERSION_1.len() - 1], &[1]].concat()));
    assert_says(
        &Save::open(&good.0).unwrap().select(&["items", "users"]).unwrap_err(),
        &["no table \"users\""],
    );
    assert_says(&output_of(ucx_ps("sm", "verify").arg(&good.0)), &["\"bias\"", "\"items\""]);
    let complaint = complaint_of(ucx_ps("sm", "verify").arg(&bad.0));
    assert_says(&complaint, &[bad.0.to_str().unwrap(), "state of table \"items\""]);
}
