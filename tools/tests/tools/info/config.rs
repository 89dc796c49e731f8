//! The list of options: its values, their origins, and the page of the manual that is made from it.

use rstest::rstest;

use crate::run::{Folder, column, info};

#[test]
fn each_value_comes_from_the_last_place_that_sets_it() {
    let home = Folder::new().with("ucx.conf", "UCX_RNDV_THRESH=1k\nUCX_ZCOPY_THRESH=1k\nUCX_TLS=tcp");
    let named = Folder::new().with("ucx.conf", "\u{feff}# Ours\r\n\r\n  UCX_ZCOPY_THRESH = \"2 KB\"\r\n");
    let run =
        |flags| info(flags).env("HOME", home.path()).env("UCX_CONFIG_DIR", named.path()).env("UCX_TLS", "SM");
    let text = run("-c --origin").text();
    let lines = Vec::from_iter(text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    let [home, named] = [&home, &named].map(|folder| folder.path().join("ucx.conf").display().to_string());
    let expected = [
        format!("# Found {home}"),
        format!("UCX_RNDV_THRESH=1K # {home}:1"),
        format!("UCX_ZCOPY_THRESH=2K # {named}:3"),
        "UCX_TLS=sm # environment".into(),
        "UCX_LOG_LEVEL=warn # default".into(),
    ];
    assert!(expected.iter().all(|line| lines.contains(line)), "{text}");
    assert_eq!(
        column(&run("-F zcopy_thr --json").json()["config"]["options"], "origin"),
        [format!("{named}:3")]
    );
}

#[rstest]
fn every_form_reads_back_as_a_file(#[values("-c", "-C", "-f", "-cCf --origin", "--origin")] flags: &str) {
    let set =
        |flags| info(flags).env("UCX_RNDV_THRESH", "intra:4k,inter:1m").env("UCX_STATS_DEST", "file:it's #1");
    let folder = Folder::new().with("ucx.conf", set(flags).text());
    assert_eq!(info("-c").within(&folder).text(), set("-c").text());
}

#[test]
fn defaults_can_be_commented_out_and_explained() {
    let text = info("-C").env("UCX_TLS", "tcp").text();
    assert_eq!(
        Vec::from_iter(text.lines().filter(|line| !line.starts_with('#'))),
        ["UCX_TLS=tcp", "UCX_NET_DEVICES=lo"]
    );
    let text = info("-f -F PEER_TIMEOUT").text();
    assert!(text.contains("counts as dead") && text.contains("# syntax:  a time"), "{text}");
}

#[test]
fn a_bad_file_is_named_with_its_line_and_hides_only_what_depends_on_it() {
    let folder = Folder::new().with("ucx.conf", "UCX_TLS=sm\nUCX_RNDV_THRESH 4k\n");
    let outcome = info("-v -c").within(&folder).finish();
    outcome.fails_with("ucx.conf:2: expected UCX_NAME=value");
    assert!(outcome.stdout.starts_with("# Library version"), "{outcome:?}");
}

#[test]
fn a_misspelt_variable_is_one_warning() {
    let outcome = info("-c -d").env("UCX_RNDV_TRESH", "4k").finish();
    assert_eq!((outcome.code, outcome.stderr.matches("did you mean UCX_RNDV_THRESH?").count()), (Some(0), 1));
}

/// The tables of the manual's page, by the start of the options' names. The last that fits an option takes it.
#[cfg(feature = "ib")]
const GROUPS: [(&str, &str); 8] = [
    ("General", ""),
    ("Shared memory", "SHM_"),
    ("TCP", "TCP_"),
    ("InfiniBand and RoCE", "IB_"),
    ("Reliable connections", "RC_"),
    ("Datagrams", "UD_"),
    ("Registration cache", "RCACHE_"),
    ("Block pools", "BLOCK_POOL_"),
];

#[test]
#[cfg(feature = "ib")]
fn the_manual_lists_every_option_as_it_is() {
    const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md");
    const MARK: &str =
        "<!-- Generated from the option table: RUCX_BLESS=1 cargo test -p rucx-tools the_manual -->\n";
    let mut tables = GROUPS.map(|(title, _)| {
        format!("\n### {title}\n\n| Variable | Default | Meaning | Takes |\n|---|---|---|---|\n")
    });
    for option in crate::run::items(&info("-c --json").json()["config"]["options"]) {
        let [name, default, help, syntax] = ["name", "default", "help", "syntax"].map(|key| {
            option[key].as_str().unwrap().replace('\n', " ").replace('|', "\\|").replace('<', "\\<")
        });
        let fits = |(_, start): &(_, &str)| name["UCX_".len()..].starts_with(start);
        let default = if default.is_empty() { "empty".to_owned() } else { format!("`{default}`") };
        tables[GROUPS.iter().rposition(fits).unwrap()] +=
            &format!("| `{name}` | {default} | {help} | {syntax} |\n");
    }
    let page = std::fs::read_to_string(PAGE).unwrap();
    let current = format!("{}{MARK}{}", page.split_once(MARK).unwrap().0, tables.concat());
    if std::env::var_os("RUCX_BLESS").is_some() {
        std::fs::write(PAGE, current).unwrap();
    } else {
        assert!(page == current, "docs/configuration.md is out of date. {MARK}");
    }
}
