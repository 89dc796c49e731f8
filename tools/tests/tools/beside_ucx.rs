//! The same settings, files and searches, given to UCX 1.22 and to us. The list of options comes from UCX itself.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::{env, fs};

use rstest::rstest;
use ucp::raw::Engine;
use ucp::{Config, Context};
use ucs::config::{Problem, Sources, Table};

use crate::run::{Folder, Run, info, perftest};

fn installed(path: &str) -> PathBuf {
    let prefix = env::var_os("RUCX_UCX_PREFIX");
    PathBuf::from(prefix.expect("set RUCX_UCX_PREFIX to where UCX 1.22 is installed, as contrib/test does"))
        .join(path)
}

fn ucx_info(arguments: &str) -> Run {
    Run::new(installed("bin/ucx_info").to_str().unwrap(), arguments)
}

struct UcxOption {
    /// Its own, and those that it inherits.
    names: Vec<String>,
    default: String,
    syntax: String,
}

fn ucx_options() -> Vec<UcxOption> {
    let (mut options, mut names, mut syntax) = (Vec::new(), Vec::new(), String::new());
    for line in ucx_info("-caf").text().lines() {
        if let Some(text) = line.strip_prefix("# syntax:") {
            syntax = text.trim().into();
        } else if let Some(inherited) = line.strip_prefix("# inherits:") {
            names = inherited.split(',').map(|name| name.trim().to_owned()).collect();
        } else if line.starts_with("UCX_") {
            let (name, default) =
                line.split_once('=').unwrap_or((line.trim_end_matches(" (deprecated)"), ""));
            names.insert(0, name.into());
            options.push(UcxOption {
                names: std::mem::take(&mut names),
                default: default.into(),
                syntax: syntax.clone(),
            });
        }
    }
    assert!(options.len() > 700, "UCX lists only {} options", options.len());
    options
}

/// Values by a part of the syntax that they are of, with some that only C's `scanf` would take. `|` parts them.
const GRAMMARS: [(&str, &str); 15] = [
    ("memory units", "0|1|8k|8KB|2m|1g|1t|inf|auto|INF|-1|8kbytes|99999999t| 8k"),
    ("unsigned", "0|1|7|256|70000|5000000000|inf|auto|-1|2.5|2x|010|99999999999999999999999"),
    ("integer", "-1|0|3|0x10"),
    ("floating point", "0|0.5|1e3|auto"),
    ("time value", "0|1|1.5s|20ms|20us|20ns|2m|inf|auto|5msec|-1|1e30"),
    ("bandwidth", "1GBs|100Mbps|auto"),
    ("<", "y|n|yes|NO|1|0|on|off"),
    ("|try", "try|maybe"),
    ("|auto>", "auto"),
    ("string", ""),
    ("hex", "0x7fff|0xFFFF|0x1ffff|auto"),
    ("numbers range", "0|20000|20000-20100|60000-70000|9-8"),
    ("signal", "0|HUP|SIGUSR1"),
    ("key is one of [intra", "intra:1k,inter:inf|4k,inter:auto|4k,|intra:-1,inter:8kbytes"),
    ("prepend '^'", "all|^all|^|^absent|^absent,^other|absent"),
];

/// More values, for options whose syntax is only "string". No list of network devices goes beyond loopback.
const STRINGS: [(&str, &str); 6] = [
    ("UCX_PROTO_INFO", "y|n|auto|used|*tag*|*put*fast*host*"),
    ("UCX_LOG_FILE", "stdout|stderr|/dev/null|file:/dev/null"),
    ("UCX_TCP_AF_PRIO", "inet|inet6,inet|inet,other"),
    ("UCX_NET_DEVICES", "lo|lo,absent[0-3]|lo, absent|lo,^absent|absent[3-1]|lo*|mlx5_0:1,"),
    ("UCX_SHM_DEVICES", "memory|^memory"),
    (
        "UCX_TLS",
        "self|sm|shm|mm|posix|sysv|cma|tcp|\\tcp|tcp:aux,self|^tcp:aux|^\\tcp|sm,^tcp|efa,srd,tcp|^gdaki|dc,sm|\
         rc_x,ud_x,dc_x,knem,xpmem,cuda,rocm,ze,ugni,gdr_copy,self|^ib,cuda,rocm|tcp,,self|tcp:other,self",
    ),
];

impl UcxOption {
    fn values(&self) -> BTreeSet<&str> {
        let name = self.names[0].as_str();
        let grammars =
            GRAMMARS.iter().filter(|(part, _)| self.syntax.contains(part) && name != "UCX_NET_DEVICES");
        let lists = grammars.chain(STRINGS.iter().filter(|(its, _)| *its == name)).map(|(_, values)| *values);
        let choices = self.syntax.strip_suffix(']').and_then(|syntax| syntax.rsplit_once('[')).map(|it| it.1);
        lists.chain(choices).flat_map(|values| values.split('|')).chain([&self.default, "other"]).collect()
    }
}

/// The settings that `variables` give, and whether they name any option of ours.
fn configure<'a>(variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> ucs::Result<(Config, bool)> {
    let (mut config, variables) = (Config::default().with("NET_DEVICES", "lo")?, Vec::from_iter(variables));
    let report = Sources::default().with_variables(variables.iter().copied()).apply(&mut config, None)?;
    let problems = || report.findings().iter().map(|finding| &finding.problem);
    assert!(!problems().any(|it| matches!(it, Problem::Unknown { .. })), "{:?}", report.findings());
    let lacked = problems().filter(|it| matches!(it, Problem::OnlyInUcx | Problem::Unsupported)).count();
    Ok((config, lacked < variables.len()))
}

#[test]
fn no_value_that_ucx_starts_with_stops_us() {
    let options = ucx_options();
    let mut values = BTreeMap::<&str, BTreeSet<&str>>::new();
    for option in &options {
        option.names.iter().for_each(|name| values.entry(name).or_default().extend(option.values()));
    }
    let (mut started, mut wrong) = (BTreeSet::new(), Vec::new());
    let mut start = |name, value| {
        let (config, _) = configure([(name, value)])?;
        if started.insert(Vec::from_iter(config.entries().into_iter().map(|entry| entry.value))) {
            Engine::new(&Context::builder().config(config).build()?)?;
        }
        Ok::<_, ucs::Error>(())
    };
    for (&name, values) in &values {
        // The values of an option that we lack cannot mask each other, and so are given all at once.
        if configure(values.iter().map(|&value| (name, value))).is_ok_and(|(_, is_ours)| !is_ours) {
            continue;
        }
        for &value in values {
            // UCX is slow to start, and what it makes of a value matters only if we refuse that.
            if let Err(error) = start(name, value)
                && ucx_info("-w -u t").env(name, value).finish().code == Some(0)
            {
                wrong.push(format!("{name}={value}: {error}"));
            }
        }
    }
    assert_eq!(wrong, [""; 0]);
    assert!(started.len() > 100, "only {} settings had an effect", started.len());
}

#[test]
fn both_libraries_start_with_every_option_at_its_default_and_we_warn_of_none() {
    let options = ucx_options();
    for program in [ucx_info, info] {
        let settable = options.iter().filter(|option| option.syntax != "N/A");
        let text = settable
            .fold(program("-w -u t"), |run, option| run.env(&option.names[0], &option.default))
            .text();
        assert!(text.contains("UCP worker") || text.contains("interface: tcp/lo"), "{text}");
    }
}

#[rstest]
fn a_file_that_ucx_printed_is_read_without_a_warning(#[values("-c", "-caf", "-fC")] flags: &str) {
    let printed = ucx_info(flags).env("UCX_RNDV_THRESH", "4k").env("UCX_MAX_RNDV_RAILS", "3").text();
    let text = info("-c").within(&Folder::new().with("ucx.conf", printed)).text();
    assert!(text.contains("\nUCX_RNDV_THRESH=4K\n") && text.contains("\nUCX_MAX_RNDV_RAILS=3\n"), "{text}");
}

#[test]
fn the_sections_that_count_are_those_that_count_in_ucx() {
    let system = ucx_info("-s").text();
    let facts = system.lines().filter_map(|line| line.strip_prefix("# ")?.split_once(": "));
    let facts =
        Vec::from_iter(facts.filter(|(fact, _)| ["CPU vendor", "CPU model", "Product name"].contains(fact)));
    assert_eq!(facts.len(), 3, "{system}");
    for (fact, value) in facts {
        let file = format!(
            "[Here]\n{fact}={value}\nUCX_MAX_RNDV_RAILS=3\n[Elsewhere]\n{fact}=x{value}\nUCX_NUM_EPS=5\n"
        );
        let folder = Folder::new().with("ucx.conf", file);
        for text in [ucx_info, info].map(|program| program("-c").within(&folder).text()) {
            assert!(
                text.contains("\nUCX_MAX_RNDV_RAILS=3\n") && text.contains("\nUCX_NUM_EPS=auto\n"),
                "{fact}={value}"
            );
        }
    }
}

/// UCX's `-d` opens every device whatever the settings, so both run where there is only loopback, and no card.
#[rstest]
#[case("-d", "rc_verbs|ud_verbs|mlx5|verbs|knem|xpmem|rocm|Transport: posix|Transport: sysv|Transport: cma")]
#[case(
    "-d",
    "#      Transport: tcp\n#         Device: lo\n|Memory domain: self|Component: tcp|Connection manager: tcp"
)]
#[case("-d -t posix", "Transport: posix|Transport: tcp")]
#[case("-d -t cma", "Transport: cma|Transport: self")]
#[case("-d -t rc_verbs", "Transport|rc_verbs")]
#[case("-d -t knem", "Transport|knem")]
#[case("-b", "#define ENABLE_MT                 1\n|--enable-mt|UCX_CONFIGURE_FLAGS|HAVE_ROCM")]
#[case("-v", "# Library version: 1.22.0\n|# Configured with: |--enable-mt|--enable-cma|--with-rocm")]
fn a_search_of_ucx_info_finds_what_it_finds_in_ucxs(#[case] flags: &str, #[case] searches: &str) {
    let namespace = rucx_test::netns::Namespace::new();
    let [theirs, ours] = [installed("bin/ucx_info"), crate::run::INFO.into()].map(|program| {
        let script = format!("mount -t sysfs none /sys && exec {} {flags}", program.display());
        let text = Run::new("unshare", &format!("--mount sh -c '{script}'")).inside(&namespace).text();
        Vec::from_iter(searches.split('|').filter(|search| text.contains(search)))
    });
    assert_eq!(ours, theirs);
}

#[rstest]
#[case("test_types_ucp", "", "ucp_contig_stream_lat")]
#[case("test_types_ucp_amo", "", "cswap_HH")]
#[case("test_types_ucp_rma", "", "get_HH")]
#[case("test_types_uct", "-x posix -d memory", "am_bcopy_bw")]
fn each_line_of_ucxs_batch_files_runs_or_is_skipped(
    #[case] file: &str,
    #[case] flags: &str,
    #[case] runs: &str,
) {
    let path = installed("share/ucx/perftest").join(file);
    let lines = fs::read_to_string(&path).unwrap();
    let outcome = perftest(&format!("--local --json -n 3 -w 1 {flags} -b {}", path.display())).finish();
    assert_eq!(outcome.code, Some(0), "{outcome:#?}");
    let json: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
    let ran = crate::run::column(&json["results"], "name");
    assert!(ran.contains(&runs), "{outcome:#?}");
    let tests = lines.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
    assert_eq!(ran.len() + outcome.stderr.matches("ucx_perftest: skipping ").count(), tests.count());
}
