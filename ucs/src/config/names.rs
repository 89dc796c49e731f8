//! What UCX's names for options mean here.
//!
//! UCX lets a transport's option be set under the transport's name or under its family's, so a name is a scope such as
//! `RC_VERBS` or `IB`, and then a stem.

use std::time::Duration;

use super::{Entry, Size, Ternary, Value};

const OPTIONS: &str = include_str!("ucx-names.txt");

/// The scopes of transports that have no counterpart here. Any name under them counts as UCX's.
const FOREIGN: [&str; 9] = ["EFA", "GAUDI", "GDR_COPY", "KNEM", "RC_GDA", "ROCM", "UGNI", "XPMEM", "ZE"];

/// Those of our options for which UCX refuses to make a context if it cannot read the value.
const VITAL: &str = "TLS NET_DEVICES SHM_DEVICES SELF_DEVICES RNDV_THRESH RNDV_SCHEME ZCOPY_THRESH MAX_RNDV_RAILS \
    NUM_EPS CM_USE_ALL_DEVICES WARN_INVALID_CONFIG RCACHE_ENABLE RCACHE_MAX_REGIONS RCACHE_MAX_SIZE SEG_SIZE";

/// For our options under each scope, the scopes that set them, in rising order of precedence. Those with a `~` stand for
/// other transports in UCX than the option does here.
const SCOPES: [(&str, &str); 4] = [
    ("RC_VERBS", "- IB RC ~RC_MLX5 RC_VERBS"),
    ("RC", "- IB RC ~RC_MLX5 RC_VERBS"),
    ("UD", "- IB UD ~UD_MLX5 UD_VERBS"),
    ("IB", "~DC ~DC_MLX5 ~UD ~UD_MLX5 ~UD_VERBS IB ~RC ~RC_MLX5 ~RC_VERBS"),
];

fn under<'a>(scope: &str, name: &'a str) -> Option<&'a str> {
    if scope == "-" { Some(name) } else { name.strip_prefix(scope)?.strip_prefix('_') }
}

/// An option of UCX.
#[derive(Clone, Copy)]
pub(super) struct UcxOption {
    /// `None` if it only tunes a part of UCX that rucx does without.
    defaults: Option<&'static str>,
}

impl UcxOption {
    /// The one with this name, which is given without `UCX_`.
    pub fn named(name: &str) -> Option<Self> {
        let found = OPTIONS.split("\n[").skip(1).find_map(|group| {
            let (scopes, options) = group.split_once(']')?;
            scopes.split(' ').filter_map(|scope| under(scope, name)).find_map(|stem| {
                let rests = options.split_ascii_whitespace().filter_map(|option| option.strip_prefix(stem));
                let mut rests = rests.filter(|rest| rest.is_empty() || rest.starts_with('='));
                rests.next().map(|rest| Self { defaults: rest.strip_prefix('=') })
            })
        });
        let is_foreign = || FOREIGN.iter().any(|scope| under(scope, name).is_some());
        found.or_else(|| is_foreign().then_some(Self { defaults: None }))
    }

    /// Whether a job could tell UCX with this value from UCX without it.
    pub fn is_changed_by(self, text: &str) -> bool {
        self.defaults.is_some_and(|all| !all.split('|').any(|default| is_same(default, text.trim())))
    }
}

fn is_same(one: &str, other: &str) -> bool {
    fn same_as<T: Value + PartialEq>(one: &str, other: &str) -> bool {
        T::parse(one).is_some_and(|one| T::parse(other) == Some(one))
    }
    let readings = [same_as::<Ternary>, same_as::<Size>, same_as::<Duration>];
    one.eq_ignore_ascii_case(other) || readings.iter().any(|same| same(one, other))
}

/// Whether a program starts on UCX whatever the value of our `option` is. Where UCX lacks the option, no job of UCX's sets it.
pub(super) fn takes_any_value(option: &str) -> bool {
    UcxOption::named(option).is_some() && !VITAL.split_whitespace().any(|vital| vital == option)
}

/// How a name sets one of our options.
#[derive(Clone, Copy)]
pub(super) struct Match {
    /// The higher wins.
    pub precedence: usize,
    /// Whether the name stands for the same transports in UCX as the option does here.
    pub is_exact: bool,
}

/// How `name` sets `option`, if it does. Both are given without `UCX_`.
pub(super) fn sets(name: &str, option: &str) -> Option<Match> {
    let scoped = SCOPES.iter().find_map(|(scope, scopes)| Some((under(scope, option)?, scopes)));
    let Some((stem, scopes)) = scoped else {
        let is_alias = (name, option) == ("MAX_RNDV_LANES", "MAX_RNDV_RAILS");
        return (name == option || is_alias)
            .then_some(Match { precedence: (!is_alias).into(), is_exact: true });
    };
    let mut scopes = name.ends_with(stem).then(|| scopes.split(' ').enumerate())?;
    let (precedence, scope) =
        scopes.find(|(_, scope)| under(scope.trim_start_matches('~'), name) == Some(stem))?;
    (name == option || UcxOption::named(name).is_some())
        .then_some(Match { precedence, is_exact: !scope.starts_with('~') })
}

/// The option whose name is most like `name`, if any is much like it.
pub(super) fn nearest(name: &str, entries: &[Entry]) -> Option<&'static str> {
    let name = name.to_ascii_uppercase();
    let likeness = |entry: &Entry| (strsim::normalized_damerau_levenshtein(&name, entry.name), entry.name);
    let (likeness, nearest) = entries.iter().map(likeness).max_by(|a, b| a.0.total_cmp(&b.0))?;
    (likeness >= 0.4).then_some(nearest)
}
