//! `-M`: how fast one core copies memory, at sizes from within its caches to beyond them.

use std::hint::black_box;
use std::time::{Duration, Instant};

use ucs::config::Size;

use super::section::Section;

/// How long each size is copied for.
const COPY_TIME: Duration = Duration::from_millis(20);

pub fn bandwidth() -> Section {
    let rows = (12..=26).step_by(2).map(|power| {
        let size = 1_usize << power;
        let (source, mut target) = (vec![1_u8; size], vec![2_u8; size]);
        let (start, mut copied) = (Instant::now(), 0);
        while copied == 0 || start.elapsed() < COPY_TIME {
            // At least a mebibyte between two readings of the clock.
            for _ in 0..(1_usize << 20).div_ceil(size) {
                black_box(&mut target).copy_from_slice(black_box(&source));
                copied += size;
            }
        }
        let rate = copied as f64 / f64::from(1 << 20) / start.elapsed().as_secs_f64();
        Section::default().value("bytes", size).shown(
            "mib_s",
            rate,
            &Size(size).to_string(),
            format_args!("{rate:.0} MiB/s"),
        )
    });
    Section::titled("Memory copy bandwidth").list("sizes", rows)
}
