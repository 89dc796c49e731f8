//! Tables, and the environment over them.

use ucs::Status;
use ucs::config::{Problem, Sources};

use super::*;
use crate::support::in_child;

fn load(variables: &[(&str, &str)], prefix: Option<&str>) -> ucs::Result<(Config, Report)> {
    let mut config = Config::default();
    let report = Sources::default().with_variables(variables.iter().copied()).apply(&mut config, prefix)?;
    Ok((config, report))
}

#[test]
fn a_table_lists_its_own_and_its_nested_options() {
    let mut config = Config::default();
    config.set("ucx_timeout", " 120 ").unwrap();
    let entries = config.entries();
    let names: Vec<_> = entries.iter().map(|entry| entry.name).collect();
    assert_eq!(names, ["TLS", "RNDV_THRESH", "TIMEOUT", "IB_GID_INDEX"]);
    let timeout = &entries[2];
    assert_eq!(timeout.help, "How long to wait.\n\nAnd a second paragraph.");
    assert_eq!((&*timeout.default, &*timeout.value), ("30s", "2m"));
}

#[test]
fn a_failed_set_says_why_and_changes_nothing() {
    let mut config = Config::default();
    let error = config.set("RNDV_TRESH", "1").unwrap_err();
    assert_eq!(error.status(), Status::NoElement);
    assert!(error.to_string().ends_with("did you mean UCX_RNDV_THRESH?"));
    assert_eq!(config.set("TIMEOUT", "soon").unwrap_err().status(), Status::InvalidParam);
    assert_eq!(config.entries(), Config::default().entries());
}

#[test]
fn a_bad_value_is_an_error_if_ucx_refuses_it_too_or_lacks_the_option() {
    assert_eq!(
        load(&[("UCX_RNDV_THRESH", "soon")], None).unwrap_err().to_string(),
        "UCX_RNDV_THRESH cannot be \"soon\": it takes auto, or a size such as 512, 8k, 2m or 1g, or inf"
    );
    assert_eq!(load(&[("UCX_TIMEOUT", "5msec")], None).unwrap_err().status(), Status::InvalidParam);
}

#[test]
fn a_value_that_ucx_starts_with_gives_the_nearest_or_none_with_a_warning() {
    let (config, report) = load(&[("UCX_RNDV_THRESH", "8kbytes"), ("UCX_IB_GID_INDEX", "x")], None).unwrap();
    assert_eq!((config.threshold, config.network.gid_index), (Auto::Fixed(Size(8192)), Auto::Auto));
    assert_eq!(
        warnings(&report),
        [
            "UCX_RNDV_THRESH is taken as \"8K\" instead of \"8kbytes\": it takes auto, or a size such as 512, 8k, 2m \
             or 1g, or inf",
            "UCX_IB_GID_INDEX is ignored: it cannot be \"x\", since it takes auto, or a whole number from 0 to 255",
        ]
    );
}

#[test]
fn an_option_that_rucx_lacks_is_a_warning_if_it_would_change_what_ucx_does() {
    let variables = [
        ("UCX_TCP_KEEPIDLE", "10000ms"),
        ("UCX_TCP_NODELAY", "Yes"),
        ("UCX_TCP_KEEPINTVL", "3"),
        ("UCX_RC_TM_ENABLE", "y"),
    ];
    let lacked = |name| format!("{name} is ignored: it is an option of UCX that rucx does not have");
    assert_eq!(
        warnings(&load(&variables, None).unwrap().1),
        ["UCX_TCP_KEEPINTVL", "UCX_RC_TM_ENABLE"].map(lacked)
    );
}

#[test]
fn a_name_or_value_cannot_forge_a_line_or_steer_the_terminal() {
    let (_, report) = load(&[("UCX_\n\x1b[2J", "1"), ("UCX_IB_GID_INDEX", "\r\x1b")], None).unwrap();
    let warnings = warnings(&report);
    assert!(warnings.len() == 2 && !warnings.concat().contains(char::is_control), "{warnings:?}");
}

#[test]
fn a_prefixed_variable_wins_for_its_program_only() {
    for prefixed in ["MPI_UCX_TLS", "UCX_MPI_TLS"] {
        let variables = [(prefixed, "sm"), ("UCX_TLS", "tcp")];
        let (config, report) = load(&variables, Some("MPI")).unwrap();
        assert_eq!((config.transports, report.findings()), (vec!["sm".into()], &[][..]));
        assert_eq!(load(&variables, None).unwrap().0.transports, ["tcp"]);
    }
}

#[test]
fn each_value_knows_where_it_came_from() {
    let (mut config, report) = load(&[("UCX_TLS", "all"), ("UCX_RNDV_THRESH", "8192")], None).unwrap();
    assert_eq!(origins(&config, &report)[..3], [Origin::Environment, Origin::Environment, Origin::Default]);
    config.threshold = Auto::Auto;
    config.network.timeout = Duration::ZERO;
    assert_eq!(origins(&config, &report)[..3], [Origin::Environment, Origin::Program, Origin::Program]);
}

#[test]
fn a_name_of_ucx_is_passed_over_and_any_other_is_a_warning() {
    let of_ucx = ["UCX_MEMTYPE_CACHE", "UCX_RC_MLX5_TM_ENABLE", "UCX_RC_TM_ENABLE", "UCX_ROCM_IPC_CACHE"];
    let (_, report) = load(&of_ucx.map(|name| (name, "n")), None).unwrap();
    assert_eq!(report.findings().iter().filter(|found| found.problem == Problem::OnlyInUcx).count(), 4);

    let others = ["UCX_IB_GID_INDX", "UCX_tls", "UCX_ZZZZZZ", "UCX_CONFIG_DIR", "PATH", "HPCX_UCX_DIR"];
    assert_eq!(
        warnings(&load(&others.map(|name| (name, "1")), None).unwrap().1),
        [
            "UCX_IB_GID_INDX is ignored: no such option; did you mean UCX_IB_GID_INDEX?",
            "UCX_tls is ignored: no such option; did you mean UCX_TLS?",
            "UCX_ZZZZZZ is ignored: no such option; `ucx_info -c` lists them",
        ]
    );
}

#[test]
fn a_misspelt_variable_is_logged_once_however_often_it_is_read() {
    let body = || {
        ucs::log::init(ucs::log::Level::Warn);
        (0..3).for_each(|_| ucs::config::load(&mut Config::default(), None).unwrap().log());
    };
    let Some(output) = in_child(|command| _ = command.env("UCX_TSL", "tcp"), body) else { return };
    let text = String::from_utf8(output.stderr).unwrap();
    assert_eq!(text.matches("UCX_TSL is ignored: no such option; did you mean UCX_TLS?").count(), 1);
}
