//! Reading, changing and printing settings.

use std::fmt::Write as _;
use std::sync::Once;

use ucp::Config;
use ucs::Result;
use ucs::config::{Problem, Sources, Table};

use crate::abi::*;
use crate::boundary::{create, explain, guard, invalid, print, text};

/// The process's settings, with logging set up as they say.
pub(super) fn read(prefix: Option<&str>, file: Option<&str>) -> Result<Config> {
    // A bad setting must be heard of before there is a level to obey.
    static LOGGING: Once = Once::new();
    LOGGING.call_once(|| ucs::log::init(Default::default()));

    let mut sources = Sources::of_process();
    if let Some(file) = file.filter(|file| std::path::Path::new(file).exists()) {
        sources = sources.with_file(file)?.with_environment();
    }
    let mut config = Config::default();
    let report = sources.apply(&mut config, prefix)?;
    config.start_log();
    report.log();
    Ok(config)
}

/// Reads settings from `ucx.conf` files, then from `filename` if it exists, then from `UCX_*` variables.
/// With the prefix `P`, `P_UCX_NAME` wins over `UCX_NAME`. Either string may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_config_read(
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut ucp_config_t,
) -> ucs_status_t {
    create("ucp_config_read", || {
        *config_p = Box::into_raw(Box::new(read(text(env_prefix).as_deref(), text(filename).as_deref())?));
        Ok(())
    })
}

/// Sets the option `UCX_name`. A name that neither rucx nor UCX has is an error, and so is a value that both refuse.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_config_modify(
    config: *mut ucp_config_t,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    explain("ucp_config_modify", || {
        let (name, value) =
            text(name).zip(text(value)).ok_or_else(|| invalid("the name or the value is null"))?;
        let change = Sources::default().with_variables([(format!("UCX_{name}"), value)]);
        let report = change.apply(&mut *config, None)?;
        if let Some(unknown) =
            report.findings().iter().find(|it| matches!(it.problem, Problem::Unknown { .. }))
        {
            return Err(invalid(unknown.to_string()));
        }
        (*config).start_log();
        report.log();
        Ok(())
    })
}

/// Writes the settings to `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_config_print(
    config: *const ucp_config_t,
    stream: *mut FILE,
    title: *const c_char,
    print_flags: ucs_config_print_flags_t,
) {
    guard(|| {
        let wants = |flag| print_flags & flag != 0;
        let mut out = String::new();
        if wants(UCS_CONFIG_PRINT_HEADER) {
            let _ = writeln!(out, "#\n# {}\n#", text(title).unwrap_or_default());
        }
        for entry in (*config).entries().iter().filter(|_| wants(UCS_CONFIG_PRINT_CONFIG)) {
            if wants(UCS_CONFIG_PRINT_DOC) {
                let _ =
                    writeln!(out, "\n# {}\n# It takes {}.", entry.help.replace('\n', "\n# "), entry.syntax);
            }
            let comment = if wants(UCS_CONFIG_PRINT_COMMENT_DEFAULT) && entry.value == entry.default {
                "# "
            } else {
                ""
            };
            let _ = writeln!(out, "{comment}UCX_{}={}", entry.name, entry.value);
        }
        print(stream, &out);
    })
}

/// Frees settings. A context keeps its own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_config_release(config: *mut ucp_config_t) {
    if !config.is_null() {
        drop(Box::from_raw(config));
    }
}
