//! `UCX_TLS`: which transports may be used.
//!
//! Every list that UCX takes is taken, and selects the nearest that rucx has.

use std::fmt;

use ucs::config::Value;

use crate::Transport;

bitflags::bitflags! {
    /// The transports of UCX that one of ours stands for.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    struct Parts: u16 {
        const SELF = 1;
        const POSIX = 1 << 1;
        const SYSV = 1 << 2;
        const CMA = 1 << 3;
        const TCP = 1 << 4;
        const RC_VERBS = 1 << 5;
        const RC_MLX5 = 1 << 6;
        const UD_VERBS = 1 << 7;
        const UD_MLX5 = 1 << 8;
        const CUDA_COPY = 1 << 9;
        const CUDA_IPC = 1 << 10;

        const MM = Self::POSIX.bits() | Self::SYSV.bits();
        const RC = Self::RC_VERBS.bits() | Self::RC_MLX5.bits();
        const UD = Self::UD_VERBS.bits() | Self::UD_MLX5.bits();
    }
}

/// Transports and aliases of UCX for which others stand in, and those others.
const SUBSTITUTES: [(&str, &str); 3] = [("dc dc_x dc_mlx5", "ib"), ("srd", "ud"), ("cma knem xpmem", "sm")];

/// Those that have no counterpart here.
const ONLY_IN_UCX: &str = "gga gga_mlx5 rc_gda cm rdmacm sockcm gdr_copy rocm rocm_copy rocm_ipc rocm_gdr ze \
    ze_copy ze_ipc gaudi gaudi_gdr ugni ugni_rdma ugni_smsg ugni_udt";

fn is_among(names: &str, item: &str) -> bool {
    names.split_whitespace().any(|name| name == item.strip_prefix('\\').unwrap_or(item))
}

/// What is used for `item` where nothing else in its list selects that.
fn substitute(item: &str) -> Option<&'static str> {
    SUBSTITUTES.iter().find(|(names, _)| is_among(names, item)).map(|(_, substitute)| *substitute)
}

impl Parts {
    /// What one item of the list stands for.
    fn named(item: &str) -> Option<Self> {
        let item = item.strip_prefix('\\').unwrap_or(item);
        if let Some(name) = item.strip_suffix(":aux") {
            return Self::named(name).map(|_| Self::empty());
        }
        Some(match item {
            "all" => Self::all(),
            "none" => Self::empty(),
            "self" => Self::SELF,
            "sm" | "shm" => Self::MM | Self::CMA,
            "mm" => Self::MM,
            "posix" => Self::POSIX,
            "sysv" => Self::SYSV,
            "cma" => Self::CMA,
            "tcp" => Self::TCP,
            "ib" => Self::RC | Self::UD,
            "rc" => Self::RC,
            "rc_v" | "rc_verbs" => Self::RC_VERBS,
            "rc_x" | "rc_mlx5" => Self::RC_MLX5,
            "ud" => Self::UD,
            "ud_v" | "ud_verbs" => Self::UD_VERBS,
            "ud_x" | "ud_mlx5" => Self::UD_MLX5,
            "cuda" => Self::CUDA_COPY | Self::CUDA_IPC,
            "cuda_copy" => Self::CUDA_COPY,
            "cuda_ipc" => Self::CUDA_IPC,
            _ => return (is_among(ONLY_IN_UCX, item) || substitute(item).is_some()).then_some(Self::empty()),
        })
    }

    fn of(transport: Transport) -> Self {
        match transport {
            Transport::Loopback => Self::SELF,
            Transport::Shm => Self::MM,
            Transport::Tcp => Self::TCP,
            Transport::Rc => Self::RC,
            Transport::Ud => Self::UD,
            Transport::Sim => Self::empty(),
        }
    }
}

/// The value of `UCX_TLS`. Make one with [`Value::parse`], or collect it from [`Transport`]s.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    text: String,
    parts: Parts,
    /// What became of each item that asks for something that rucx lacks.
    remarks: Vec<String>,
}

impl Tls {
    /// Whether `transport` may carry data.
    pub fn allows(&self, transport: Transport) -> bool {
        self.parts.intersects(Parts::of(transport))
    }

    /// Whether shared memory may use cross-memory attach.
    pub fn allows_cma(&self) -> bool {
        self.parts.contains(Parts::CMA)
    }

    /// Whether buffers may be in CUDA memory.
    pub fn allows_cuda(&self) -> bool {
        self.parts.intersects(Parts::CUDA_COPY | Parts::CUDA_IPC)
    }

    /// Whether processes of one host may copy from and to each other's CUDA memory.
    pub fn allows_cuda_ipc(&self) -> bool {
        self.parts.contains(Parts::CUDA_IPC)
    }

    /// A sentence about the transports that it asks for and rucx lacks, if there are any.
    pub fn complaint(&self) -> Option<String> {
        (!self.remarks.is_empty()).then(|| format!("in UCX_TLS={self}, {}", self.remarks.join(", and ")))
    }

    /// Why `transport` is not allowed, and what to change.
    pub(super) fn why_not(&self, transport: Transport) -> String {
        let name = match transport {
            Transport::Shm => "sm",
            Transport::Rc => "rc",
            Transport::Ud => "ud",
            other => other.name(),
        };
        if self.text.starts_with('^') {
            format!("left out by UCX_TLS={self} (take it off that list to allow it)")
        } else {
            format!("left out by UCX_TLS={self} (add {name} to allow it)")
        }
    }
}

impl Value for Tls {
    fn parse(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let (excluded, items) = super::split_list(&text);
        if items.is_empty() || excluded && items.contains(&"all") {
            return None;
        }
        let named: Parts = items.iter().map(|item| Parts::named(item)).collect::<Option<_>>()?;
        // Asking for an mlx5 transport selects the verbs one, but shutting one out leaves the verbs one be.
        let mut parts = if excluded { !named - Parts::RC_MLX5 - Parts::UD_MLX5 } else { named };
        let mut remarks = Vec::new();
        for item in items.iter().filter(|_| !excluded) {
            let adds = |name: &&str| {
                let wanted = Parts::named(name).unwrap_or(Parts::empty());
                Transport::REAL
                    .iter()
                    .map(|&it| Parts::of(it))
                    .any(|it| wanted.intersects(it) && !named.intersects(it))
            };
            if let Some(substitute) = substitute(item).filter(adds) {
                parts |= Parts::named(substitute)?;
                remarks.push(format!("{item} is taken as {substitute}, the nearest in rucx"));
            } else if is_among(ONLY_IN_UCX, item) {
                remarks.push(format!("{item} is ignored, since rucx has nothing like it"));
            }
        }
        Some(Self { text: super::join_list(excluded, &items), parts, remarks })
    }

    /// The list without the names that neither library knows. To UCX, `^all` is `all`. It takes even a list that leaves
    /// nothing, and then finds no device when a context is made.
    fn nearest(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let (excluded, mut items) = super::split_list(&text);
        items.retain(|&item| Parts::named(item).is_some() && !(excluded && item == "all"));
        match (items.is_empty(), excluded) {
            (true, true) => Self::parse("all"),
            (true, false) => Self::parse("none"),
            (false, _) => Self::parse(&super::join_list(excluded, &items)),
        }
    }

    fn print(&self) -> String {
        self.text.clone()
    }

    fn syntax() -> String {
        "all, or a list of self, sm, tcp, rc, ud, ib, cuda and UCX's other names for transports; a ^ before the list \
         excludes them"
            .into()
    }
}

impl FromIterator<Transport> for Tls {
    fn from_iter<I: IntoIterator<Item = Transport>>(transports: I) -> Self {
        let real = transports.into_iter().filter(|transport| Transport::REAL.contains(transport));
        let names: Vec<_> = real.map(Transport::name).collect();
        Self::nearest(&names.join(",")).expect("every list has a nearest one")
    }
}

impl fmt::Display for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case("all", "self shm tcp rc_verbs ud_verbs cma")]
    #[case("SM, self", "self shm cma")]
    #[case("posix,tcp", "shm tcp")]
    #[case("sysv,cma", "shm cma")]
    #[case("rc_x,ud:aux", "rc_verbs")]
    #[case("ib,cuda,rocm,dc", "rc_verbs ud_verbs")]
    #[case("dc_x,xpmem", "shm rc_verbs ud_verbs cma")]
    #[case("srd,dc:aux", "ud_verbs")]
    #[case("cma", "shm cma")]
    #[case("none", "")]
    #[case("^dc,srd,knem", "self shm tcp rc_verbs ud_verbs cma")]
    #[case("\\ud_verbs,", "ud_verbs")]
    #[case("^ib,sm", "self tcp")]
    #[case("^cma,rc_verbs", "self shm tcp ud_verbs")]
    #[case("^posix,rc_mlx5,ud:aux,tcp", "self shm rc_verbs ud_verbs cma")]
    fn a_list_selects_what_it_would_in_ucx(#[case] text: &str, #[case] expected: &str) {
        let tls = Tls::parse(text).unwrap();
        let allowed = Transport::REAL.iter().filter(|&&transport| tls.allows(transport));
        let names: Vec<_> =
            allowed.map(|allowed| allowed.name()).chain(tls.allows_cma().then_some("cma")).collect();
        assert_eq!(names.join(" "), expected);
        assert_eq!(Tls::parse(&tls.print()), Some(tls));
    }

    #[rstest]
    #[case("all", true, true)]
    #[case("sm,cuda", true, true)]
    #[case("tcp,cuda_copy", true, false)]
    #[case("^cuda_ipc", true, false)]
    #[case("^cuda", false, false)]
    #[case("tcp,gdr_copy", false, false)]
    fn cuda_is_selected_like_a_transport(#[case] text: &str, #[case] copies: bool, #[case] ipc: bool) {
        let tls = Tls::parse(text).unwrap();
        assert_eq!((tls.allows_cuda(), tls.allows_cuda_ipc()), (copies, ipc));
    }

    #[rstest]
    #[case("dc,sm", Some("in UCX_TLS=dc,sm, dc is taken as ib, the nearest in rucx"))]
    #[case("tcp,rocm", Some("in UCX_TLS=tcp,rocm, rocm is ignored, since rucx has nothing like it"))]
    #[case("rc,ud,dc,posix,cma,knem", None)]
    #[case("^dc,rocm", None)]
    fn what_rucx_lacks_is_remarked_on_unless_the_list_has_its_like(
        #[case] text: &str,
        #[case] expected: Option<&str>,
    ) {
        assert_eq!(Tls::parse(text).unwrap().complaint().as_deref(), expected);
    }

    #[rstest]
    #[case("efa,tcp,self", "tcp,self")]
    #[case("^glex,tcp", "^tcp")]
    #[case("^gdaki", "all")]
    #[case("^all", "all")]
    #[case("sm,^tcp", "sm")]
    #[case("tpc", "none")]
    #[case("", "none")]
    #[case("^", "all")]
    fn the_nearest_list_leaves_out_unknown_names(#[case] text: &str, #[case] expected: &str) {
        assert_eq!(Tls::nearest(text).unwrap().print(), expected);
    }

    #[rstest]
    fn a_misspelt_or_empty_list_is_refused(
        #[values("tpc", "sm,^tcp", "rc:axu", "", "^", "sm tcp")] text: &str,
    ) {
        assert_eq!(Tls::parse(text), None);
    }
}
