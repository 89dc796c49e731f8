//! Draws latency and bandwidth over message size, side by side over one legend, as SVG.
//!
//! A test has one colour. Its saved results, if any, are dashed.

use std::fs;
use std::ops::Range;
use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;
use ucs::config::Size;
use ucs::{Error, Result};

use super::record::Record;
use crate::console::{invalid, refuse};

const FONT: &str = "sans-serif";
/// The size of each of the two panels, in pixels.
const PANEL: (u32, u32) = (600, 480);
const LEGEND_ROW: u32 = 24;
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

type Drawn = Result<(), Box<dyn std::error::Error>>;

/// The results of one test at several sizes.
struct Series<'a> {
    label: String,
    colour: RGBColor,
    saved: bool,
    records: Vec<&'a Record>,
}

impl Series<'_> {
    /// Its entry in the legend: a sample of its line, and its label.
    fn draw_key(&self, cell: &DrawingArea<SVGBackend<'_>, Shift>) -> Drawn {
        let dashes: &[(i32, i32)] = if self.saved { &[(0, 6), (11, 17), (22, 28)] } else { &[(0, 28)] };
        for &(from, to) in dashes {
            cell.draw(&PathElement::new([(from, 10), (to, 10)], self.colour.stroke_width(2)))?;
        }
        Ok(cell.draw(&Text::new(self.label.as_str(), (36, 4), (FONT, 17)))?)
    }
}

/// Fails if `path` is no place for a plot. It leaves what is there alone.
pub fn check_path(path: &Path) -> Result<()> {
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
        refuse!("--plot draws SVG, so {} should end in .svg", path.display());
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    rustix::fs::access(if path.exists() { path } else { folder }, rustix::fs::Access::WRITE_OK)
        .map_err(|cause| Error::os(format_args!("cannot write {}", path.display()), cause))
}

pub fn draw(path: &Path, results: &[Record], baseline: &[Record]) -> Result<()> {
    let mut svg = String::new();
    render(&mut svg, &series(results, baseline))
        .map_err(|cause| invalid(format!("cannot draw the plot: {cause}")))?;
    fs::write(path, svg).map_err(|cause| Error::os(format_args!("cannot write {}", path.display()), cause))
}

fn series<'a>(results: &'a [Record], baseline: &'a [Record]) -> Vec<Series<'a>> {
    let (mut all, mut names) = (Vec::<Series>::new(), Vec::new());
    for (record, saved) in results.iter().map(|it| (it, false)).chain(baseline.iter().map(|it| (it, true))) {
        // Batch files often name a line after its size, which is what the horizontal axis shows.
        let parts = record.name.split('/').filter(|part| crate::values::bytes(part) != Ok(record.size));
        let name = Some(Vec::from_iter(parts).join("/")).filter(|name| !name.is_empty());
        let name = name.unwrap_or_else(|| record.test.clone());
        let label = format!("{name} over {}{}", record.transport, if saved { ", saved" } else { "" });
        if !names.contains(&name) {
            names.push(name.clone());
        }
        let colour = COLOURS[names.iter().take_while(|other| **other != name).count() % COLOURS.len()];
        match all.iter_mut().find(|series| series.label == label) {
            Some(series) => series.records.push(record),
            None => all.push(Series { label, colour, saved, records: vec![record] }),
        }
    }
    all.iter_mut().for_each(|series| series.records.sort_by_key(|record| record.size));
    all
}

fn render(svg: &mut String, all: &[Series<'_>]) -> Drawn {
    // No font can be measured here, so each character is given the room of a wide one.
    let longest = all.iter().map(|series| series.label.chars().count()).fold(0, usize::max);
    let columns = (2 * PANEL.0 as usize / (9 * longest + 90)).clamp(1, all.len());
    let rows = all.len().div_ceil(columns);
    let size = (2 * PANEL.0, PANEL.1 + LEGEND_ROW * rows as u32 + 16);
    let root = SVGBackend::with_string(svg, size).into_drawing_area();
    root.fill(&WHITE)?;
    let (panels, legend) = root.split_vertically(PANEL.1);
    let (left, right) = panels.split_horizontally(PANEL.0);
    for (series, cell) in all.iter().zip(legend.margin(0, 16, 88, 0).split_evenly((rows, columns))) {
        series.draw_key(&cell)?;
    }
    let latency = Panel {
        title: "Time per message: median, shaded up to p99",
        unit: "time (log scale)",
        value: |record| record.latency_us.p50.max(1e-6).log10(),
        upper: |record| record.latency_us.p99.max(1e-6).log10(),
        logarithmic: true,
    };
    let bandwidth = |record: &Record| record.bandwidth_mib_s;
    latency.draw(&left, all)?;
    Panel { title: "Bandwidth", unit: "MiB/s", value: bandwidth, upper: bandwidth, logarithmic: false }
        .draw(&right, all)?;
    Ok(root.present()?)
}

struct Panel {
    title: &'static str,
    unit: &'static str,
    value: fn(&Record) -> f64,
    /// The top of the band above the line.
    upper: fn(&Record) -> f64,
    /// Whether the values are powers of ten.
    logarithmic: bool,
}

impl Panel {
    fn draw(&self, area: &DrawingArea<SVGBackend<'_>, Shift>, all: &[Series<'_>]) -> Drawn {
        let records = || all.iter().flat_map(|series| &series.records);
        let x = |record: &Record| (record.size.max(1) as f64).log2();
        let sizes = extent(records().map(|record| x(record)));
        let values = extent(records().flat_map(|record| [(self.value)(record), (self.upper)(record)]));
        let (sizes, values) = match self.logarithmic {
            true => (sizes.start - 0.5..sizes.end + 0.5, values.start.floor()..values.end.floor() + 1.0),
            false => (sizes.start - 0.5..sizes.end + 0.5, 0.0..(values.end * 1.15).max(0.01)),
        };
        // With no more labels than whole numbers, each lands on a power of two or of ten.
        let x_labels = ((sizes.end - sizes.start) as usize).clamp(1, 11);
        let y_labels = if self.logarithmic { (values.end - values.start) as usize + 1 } else { 8 };
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, (FONT, 22))
            .margin(16)
            .x_label_area_size(48)
            .y_label_area_size(72)
            .build_cartesian_2d(sizes, values)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.12))
            .label_style((FONT, 16))
            .axis_desc_style((FONT, 18))
            .x_desc("message size in bytes")
            .y_desc(self.unit)
            .x_labels(x_labels)
            .y_labels(y_labels)
            .x_label_formatter(&|power| Size(power.exp2().round() as usize).to_string())
            .y_label_formatter(&|&y| {
                if self.logarithmic { time(y) } else { ((y * 1e6).round() / 1e6).to_string() }
            })
            .draw()?;

        for Series { colour, saved, records, .. } in all {
            let points = |y: fn(&Record) -> f64| records.iter().map(move |record| (x(record), y(record)));
            let style = colour.stroke_width(2);
            if *saved {
                chart.draw_series(DashedLineSeries::new(points(self.value), 6, 5, style))?;
            } else {
                let band = Vec::from_iter(points(self.value).chain(points(self.upper).rev()));
                chart.draw_series([Polygon::new(band, colour.mix(0.15))])?;
                chart.draw_series(LineSeries::new(points(self.value), style))?;
            }
            let dot = if *saved { colour.stroke_width(1) } else { colour.filled() };
            chart.draw_series(points(self.value).map(|point| Circle::new(point, 3, dot)))?;
        }
        Ok(())
    }
}

/// Ten to the `power` microseconds, in the unit that needs the fewest digits.
fn time(power: f64) -> String {
    let unit = (power / 3.0).floor().clamp(-1.0, 2.0);
    let number = (10_f64.powf(power - 3.0 * unit) * 1e6).round() / 1e6;
    format!("{number} {}", ["ns", "µs", "ms", "s"][(unit + 1.0) as usize])
}

fn extent(values: impl Iterator<Item = f64>) -> Range<f64> {
    values.fold(f64::MAX..f64::MIN, |range, value| range.start.min(value)..range.end.max(value))
}
