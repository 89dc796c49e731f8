//! Sizes and times: a number, then a unit.
//!
//! A number too large for its type is refused, never wrapped. The nearest value to it is `inf`.

use std::fmt;
use std::time::Duration;

use super::Value;
use super::value::leading_count;

/// A number of bytes. Its units are powers of 1024.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(pub usize);

impl Size {
    /// No limit: `inf`.
    pub const INF: Self = Self(usize::MAX);
}

const BYTES: [(&str, u128); 5] = [("T", 1 << 40), ("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10), ("", 1)];
const SECOND: u128 = 1_000_000_000;
const NANOSECONDS: [(&str, u128); 5] =
    [("m", 60 * SECOND), ("s", SECOND), ("ms", 1_000_000), ("us", 1_000), ("ns", 1)];

/// Splits "1.5 KB" into "1.5" and "kb".
fn split(text: &str) -> (&str, String) {
    let number = text.trim_end_matches(char::is_alphabetic);
    (number.trim_end(), text[number.len()..].to_lowercase())
}

/// UCX reads two letters of a unit, so `8kbytes` is `8kb`.
fn unit_in_ucx(text: &str) -> Option<&str> {
    text.get(..text.len().min(2)).filter(|unit| unit.bytes().all(|byte| byte.is_ascii_alphabetic()))
}

/// `number` of the unit called `unit`, counted in the smallest of `units`.
fn scaled(number: &str, unit: &str, units: &[(&str, u128)]) -> Option<u128> {
    let (_, scale) = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit))?;
    if let Ok(whole) = number.parse::<u128>() {
        return whole.checked_mul(*scale);
    }
    let number: f64 = number.parse().ok()?;
    (number.is_finite() && number >= 0.0).then(|| (number * *scale as f64).round() as u128)
}

/// `amount` in the largest of `units` that divides it.
fn printed(amount: u128, units: &[(&str, u128)]) -> String {
    let unit = units.iter().find(|(_, scale)| amount >= *scale && amount.is_multiple_of(*scale));
    unit.map_or("0".into(), |(name, scale)| format!("{}{name}", amount / scale))
}

impl Value for Size {
    fn parse(text: &str) -> Option<Self> {
        if let Some(bytes) = usize::parse(text) {
            return Some(Self(bytes));
        }
        let (number, unit) = split(text);
        let binary = unit.strip_suffix("ib").filter(|prefix| !prefix.is_empty());
        let unit = binary.or(unit.strip_suffix('b')).unwrap_or(&unit);
        // "8.192" may be 8192 with a separator, and is no number of bytes.
        if unit.is_empty() && number.contains('.') {
            return None;
        }
        scaled(number, unit, &BYTES)?.try_into().ok().map(Self)
    }

    fn nearest(text: &str) -> Option<Self> {
        let (count, rest) = leading_count(text)?;
        let Self(unit) = Self::parse(&format!("1{}", unit_in_ucx(rest)?))?;
        Some(Self(usize::try_from(count).unwrap_or(usize::MAX).saturating_mul(unit)))
    }

    fn print(&self) -> String {
        if *self == Self::INF { "inf".into() } else { printed(self.0 as u128, &BYTES) }
    }

    fn syntax() -> String {
        "a size such as 512, 8k, 2m or 1g, or inf".into()
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.print())
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("inf") {
            return Some(Self::MAX);
        }
        let (number, unit) = split(text);
        let unit = match unit.as_str() {
            "" | "sec" => "s",
            "min" => "m",
            "µs" | "μs" => "us",
            unit => unit,
        };
        // 584 years at most, so that adding any finite time to an `Instant` cannot overflow.
        scaled(number, unit, &NANOSECONDS)?.try_into().ok().map(Self::from_nanos)
    }

    fn nearest(text: &str) -> Option<Self> {
        let (number, rest) = split(text);
        let unit = Self::parse(&format!("1{}", unit_in_ucx(&rest)?))?;
        let count = number.parse::<f64>().ok().filter(|count| *count >= 0.0)?;
        Some(Self::try_from_secs_f64(count * unit.as_secs_f64()).unwrap_or(Self::MAX))
    }

    fn print(&self) -> String {
        if self.as_nanos() > u64::MAX.into() { "inf".into() } else { printed(self.as_nanos(), &NANOSECONDS) }
    }

    fn syntax() -> String {
        "a time such as 500ns, 20us, 10ms, 1.5s or 2m, or inf".into()
    }
}
