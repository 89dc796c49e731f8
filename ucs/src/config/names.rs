//! Tells a name that only UCX has from a misspelt one.
//!
//! UCX lets a transport's option be set under the transport's name or under its family's, so a name is
//! UCX's if it is a known stem after any of the known scopes.

use super::Entry;

const SCOPES: &str = "IB RC RC_VERBS RC_MLX5 DC DC_MLX5 UD UD_VERBS UD_MLX5 IB_MLX5 MLX5 GGA GGA_MLX5 SRD EFA \
    MM POSIX SYSV XPMEM SM SCOPY CMA KNEM SELF TCP TCP_CM RDMA_CM CM";

/// Names under these belong to parts of UCX that have no counterpart here.
const FOREIGN: &str = "CUDA GDR_COPY GDA RC_GDA ROCM ZE GAUDI UGNI VFS PROFILE STATS MEMTRACK";

const STEMS: &str = include_str!("ucx-names.txt");

/// Whether UCX has an option of this name, which is given without `UCX_`.
pub(super) fn is_in_ucx(name: &str) -> bool {
    let under = |scope| name.strip_prefix(scope)?.strip_prefix('_');
    let is_stem = |stem| STEMS.split_whitespace().any(|known| known == stem);
    is_stem(name)
        || SCOPES.split_whitespace().filter_map(under).any(is_stem)
        || FOREIGN.split_whitespace().any(|scope| under(scope).is_some())
}

/// The option whose name is most like `name`, if any is much like it.
pub(super) fn nearest(name: &str, entries: &[Entry]) -> Option<&'static str> {
    let name = name.to_ascii_uppercase();
    let likeness = |entry: &Entry| (strsim::normalized_damerau_levenshtein(&name, entry.name), entry.name);
    let (likeness, nearest) = entries.iter().map(likeness).max_by(|a, b| a.0.total_cmp(&b.0))?;
    (likeness >= 0.4).then_some(nearest)
}
