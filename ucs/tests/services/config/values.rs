//! UCX's syntax for values.

use std::fmt::Debug;
use std::time::Duration;

use proptest::prelude::*;
use ucs::config::{Auto, Size, Ternary, Value};
use ucs::log::Level;

use crate::support::seeded;

fn reads<T: Value + PartialEq + Debug>(good: &[(&str, T)], bad: &[&str]) {
    good.iter().for_each(|(text, value)| assert_eq!(T::parse(text).as_ref(), Some(value), "{text}"));
    bad.iter().for_each(|text| assert_eq!(T::parse(text), None, "{text}"));
}

#[test]
fn sizes_have_binary_units() {
    let good = [("0", 0), ("12b", 12), ("8k", 8192), ("8 KB", 8192), ("8KiB", 8192), ("1.5m", 3 << 19)];
    reads(&good.map(|(text, bytes)| (text, Size(bytes))), &["", "k", "-1", "-1k", "8x", "8ib", "8kk", "nan"]);
    reads(&[("2G", Size(2 << 30)), ("0x1b", Size(27)), ("INF", Size::INF)], &["8.192", "8,192", "99999999t"]);
}

#[test]
fn times_are_seconds_unless_they_say_otherwise() {
    let good = [("2", 2_000_000), ("1.5S", 1_500_000), ("20000000.00us", 20_000_000), ("3 ms", 3000)];
    reads(&good.map(|(text, micros)| (text, Duration::from_micros(micros))), &["", "s", "-1s", "1h", "1e30"]);
    reads(&[("2m", Duration::from_secs(120)), ("1.65e-6", Duration::from_nanos(1650))], &["1,5s"]);
    reads(&[("Inf", Duration::MAX)], &["infs"]);
}

#[test]
fn numbers_switches_and_lists_read_as_in_ucx() {
    reads(&[("255", 255_u8), ("0xFF", 255)], &["256", "-1", "inf", "1.0", "0x", "0x-0", ""]);
    reads(&[("inf", usize::MAX), ("7", 7)], &["-1", "auto"]);
    reads(&[("Y", true), ("on", true), ("1", true), ("No", false), ("OFF", false)], &["try", "2", ""]);
    reads(&[("TRY", Ternary::Try), ("n", Ternary::No)], &["perhaps"]);
    reads(&[("AUTO", Auto::Auto), ("-3", Auto::Fixed(-3))], &["automatic"]);
    reads(&[("1, 2 ,3,", vec![1, 2, 3]), ("", vec![])], &["1,x", "1 2"]);
    reads(&[("DIAG", Level::Warn), ("poll", Level::Trace)], &["loud"]);
}

#[test]
fn the_nearest_value_is_what_ucx_reads_within_our_limits() {
    let sizes = ["8kbytes", "-1", "99999999t", "8.5", "8p", "k"].map(Size::nearest);
    assert_eq!(sizes, [Some(Size(8192)), Some(Size::INF), Some(Size::INF), None, None, None]);
    let counts = ["2x", "2.5", "300", "-1", "inf", "0x100", "x"].map(u8::nearest);
    assert_eq!(counts, [Some(2), Some(2), Some(255), Some(255), Some(255), Some(255), None]);
    let times = ["500msec", "1e30", "-1s", "1h"].map(Duration::nearest);
    assert_eq!(times, [Some(Duration::from_millis(500)), Some(Duration::MAX), None, None]);
    assert_eq!(["1,x,2", "x"].map(Vec::<u8>::nearest), [Some(vec![1, 2]), None]);
}

fn round_trips<T: Value + PartialEq + Debug>(value: T) {
    let text = value.print();
    for text in [text.to_uppercase(), text.to_lowercase()] {
        assert_eq!(T::parse(&text).as_ref(), Some(&value), "{text}");
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn what_is_printed_reads_back_in_any_letter_case(number: u64, shift in 0..64_u32, list: Vec<i32>, on: bool) {
        round_trips(Size((number << shift) as usize));
        round_trips(Auto::Fixed(Size((number >> shift) as usize)));
        round_trips(Duration::from_nanos(number >> shift));
        round_trips(Duration::from_millis(number >> 40));
        round_trips(number);
        round_trips(list);
        round_trips(on);
    }

    #[test]
    fn whatever_is_accepted_prints_as_itself(text in "[-+]?[0-9.ex]{0,22} ?[a-zµİ]{0,3}|\\PC{0,6}") {
        Size::parse(&text).into_iter().for_each(round_trips);
        Duration::parse(&text).into_iter().for_each(round_trips);
        u32::parse(&text).into_iter().for_each(round_trips);
        f64::parse(&text).into_iter().for_each(round_trips);
    }
}
