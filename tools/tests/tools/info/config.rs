//! The list of options: its values, their origins, and the page of the manual that is made from it.

use rstest::rstest;

use crate::run::{Folder, column, info, perftest};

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
    let folder = Folder::new().with("ucx.conf", "UCX_TLS=sm\nUCX_RNDV_THRESH=soon\n");
    let outcome = info("-v -c").within(&folder).finish();
    outcome.fails_with("ucx.conf:2: UCX_RNDV_THRESH cannot be");
    assert!(outcome.stdout.starts_with("# Library version"), "{outcome:?}");
}

#[test]
fn a_misspelt_variable_is_one_warning() {
    let outcome = info("-c -d").env("UCX_RNDV_TRESH", "4k").finish();
    assert_eq!((outcome.code, outcome.stderr.matches("did you mean UCX_RNDV_THRESH?").count()), (Some(0), 1));
}

/// The value that `option` gets from `variables`, and the warnings without their headings.
fn outcome_of(variables: &str, option: &str) -> (String, Vec<String>) {
    let variables = variables.split(' ').map(|setting| setting.split_once('=').unwrap());
    let outcome = variables.fold(info("-c -d"), |run, (name, value)| run.env(name, value)).finish();
    let value = outcome.stdout.lines().find_map(|line| line.strip_prefix(&format!("UCX_{option}=")));
    let warnings = outcome.stderr.lines().map(|line| line.split_once(": ").unwrap().1.to_owned());
    (value.unwrap_or_else(|| panic!("{outcome:?}")).into(), warnings.collect())
}

#[rstest]
#[case("UCX_MAX_RNDV_LANES=4", "MAX_RNDV_RAILS", "4", &[])]
#[case("UCX_MAX_RNDV_RAILS=3 UCX_MAX_RNDV_LANES=4", "MAX_RNDV_RAILS", "3", &[])]
#[case("UCX_MAX_RNDV_RAILS=inf", "MAX_RNDV_RAILS", "255", &["is taken as \"255\" instead of \"inf\""])]
#[case("UCX_MAX_NUM_EPS=9", "RC_VERBS_MAX_NUM_EPS", "9", &[])]
#[case("UCX_RC_MAX_NUM_EPS=auto", "RC_VERBS_MAX_NUM_EPS", "256", &[])]
#[case("UCX_RNDV_THRESH=intra:-1,inter:8kbytes,", "RNDV_THRESH", "intra:inf,inter:8K", &["is taken as"])]
#[case("UCX_PROTO_INFO=*tag*", "PROTO_INFO", "y", &["is taken as \"y\""])]
#[case("UCX_TLS=efa,tcp", "TLS", "tcp", &["is taken as \"tcp\" instead of \"efa,tcp\""])]
#[case("UCX_TLS=rocm,sm", "TLS", "rocm,sm", &["rocm is ignored"])]
#[case("UCX_TLS=rocm,sm UCX_WARN_INVALID_CONFIG=n", "TLS", "rocm,sm", &[])]
#[case("UCX_TCP_PORT_RANGE=60000-70000", "TCP_PORT_RANGE", "60000-65535", &["is taken as"])]
#[case("UCX_LOG_LEVEL=loud", "LOG_LEVEL", "warn", &["UCX_LOG_LEVEL is ignored: it cannot be \"loud\""])]
#[case("UCX_TCP_KEEPCNT=3", "TLS", "all", &["UCX_TCP_KEEPCNT is ignored"])]
#[case("UCX_TCP_KEEPCNT=3 UCX_ZZZ=1 UCX_WARN_UNUSED_ENV_VARS=n", "TLS", "all", &[])]
#[cfg_attr(feature = "ib", case("UCX_IB_TX_QUEUE_LEN=99", "UD_TX_QUEUE_LEN", "99", &[]))]
#[cfg_attr(feature = "ib", case("UCX_IB_TX_QUEUE_LEN=99 UCX_RC_VERBS_TX_QUEUE_LEN=77", "RC_TX_QUEUE_LEN", "77", &[]))]
#[cfg_attr(feature = "ib", case("UCX_RC_TX_QUEUE_LEN=99 UCX_RC_VERBS_TX_QUEUE_LEN=x", "RC_TX_QUEUE_LEN", "99", &["cannot be"]))]
#[cfg_attr(feature = "ib", case("UCX_RC_MLX5_SL=3 UCX_RC_VERBS_SL=auto", "IB_SL", "3", &["is taken as UCX_IB_SL"]))]
#[cfg_attr(feature = "ib", case("UCX_IB_SL=1 UCX_DC_MLX5_SL=2", "IB_SL", "1", &["UCX_IB_SL sets the same option"]))]
#[cfg_attr(feature = "ib", case("UCX_IB_GID_INDEX=-1", "IB_GID_INDEX", "auto", &["cannot be"]))]
#[cfg_attr(feature = "ib", case("UCX_UD_VERBS_TX_MAX_BUFS=-1", "UD_TX_MAX_BUFS", "inf", &[]))]
fn a_setting_of_ucx_is_honoured_or_gets_one_warning(
    #[case] variables: &str,
    #[case] option: &str,
    #[case] value: &str,
    #[case] parts: &[&str],
) {
    let (found, warnings) = outcome_of(variables, option);
    assert_eq!((found.as_str(), warnings.len()), (value, parts.len()), "{warnings:?}");
    assert!(warnings.iter().zip(parts).all(|(warning, part)| warning.contains(part)), "{warnings:?}");
}

#[test]
fn the_settings_without_effect_are_listed() {
    let folder =
        Folder::new().with("ucx.conf", "UCX_TCP_SNDBUF=1m\nstray\n[Old]\nCPU model=Abacus\nUCX_HEAL=y");
    let run = |flags| {
        let run = info(flags).within(&folder).env("UCX_TLS", "sm").env("UCX_SHM_YIELD", "n");
        run.env("UCX_MEMTYPE_CACHE", "n").env("UCX_MAX_RNDV_RAILS", "inf")
    };
    let json = run("--unused --json").json();
    assert_eq!(
        column(&json["unused"]["settings"], "variable"),
        ["the line", "UCX_HEAL", "UCX_MEMTYPE_CACHE", "UCX_TCP_SNDBUF"]
    );
    let last = "./ucx.conf:1: UCX_TCP_SNDBUF is ignored: there is no tcp: left out by UCX_TLS=sm (add tcp to allow it)";
    assert_eq!(run("--unused").text().lines().last(), Some(last));
    assert_eq!(info("--unused").text(), "");
}

#[test]
fn the_log_goes_to_the_file_that_is_named() {
    let folder = Folder::new();
    let run = |file| {
        perftest("-l -t tag_lat -n 1")
            .within(&folder)
            .env("UCX_TSL", "sm")
            .env("UCX_PROTO_INFO", "y")
            .env("UCX_LOG_FILE", file)
    };
    let running = run("file:%e-%h-%p-%z%").start();
    let name = format!("ucx_perftest-{}-{}-%z%", ucs::sys::host::name(), running.0.id());
    running.finish().text();
    let log = std::fs::read_to_string(folder.path().join(name)).unwrap();
    assert!(log.contains("did you mean UCX_TLS?") && log.contains("over self/memory"), "{log}");
    assert!(run("stdout").text().contains("did you mean UCX_TLS?"));

    let outcome = run("absent/log").finish();
    let warnings = ["UCX_LOG_FILE is ignored: cannot write to \"absent/log\"", "did you mean UCX_TLS?"];
    assert!(outcome.code == Some(0) && warnings.iter().all(|it| outcome.stderr.contains(it)), "{outcome:?}");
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
