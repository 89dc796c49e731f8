//! Options, each declared once with its variable, type, default and help.
//!
//! [`options!`](crate::options) declares a [`Table`], a [`Value`] reads and prints one type in UCX's
//! syntax, and [`load`] fills a table from `ucx.conf` files and `UCX_*` variables.

mod accounts;
mod assign;
mod conditions;
mod file;
mod names;
mod places;
mod report;
mod sources;
mod table;
mod units;
mod value;

pub(crate) use accounts::user_name;
pub use report::{Finding, Origin, Problem, Report};
pub use sources::{Sources, load};
pub use table::{Entry, Table};
pub use units::Size;
pub use value::{Auto, Ternary, Value};

/// What the macros expand to.
#[doc(hidden)]
pub mod expansion {
    pub use super::table::{assign, default, entry, nearest};
}
