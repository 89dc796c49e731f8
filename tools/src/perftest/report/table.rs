//! Results as lines of text. The table and the CSV have UCX's columns, so that scripts which read those go on working.

use clap::ValueEnum;

use crate::perftest::catalog::{Api, Pattern};
use crate::perftest::cli::{Cli, Layout};
use crate::perftest::measure::{Measured, Reading, Route};
use crate::perftest::plan::Step;
use crate::perftest::spec::Spec;

const WIDE_RULE: &str = "+--------------+--------------+------------------------------+---------------------+-----------------------+";
const RULE: &str = "+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Ucx,
    Csv,
    /// One row a size, with three percentiles.
    Sweep,
}

pub struct Table<'a> {
    pub form: Form,
    pub cli: &'a Cli,
}

/// What is about to be measured, in a box.
pub fn description(spec: &Spec) -> String {
    let name = |layout: Option<Layout>| Some(layout?.to_possible_value()?.get_name().to_owned());
    let layouts: Vec<_> = [spec.send_layout, spec.receive_layout].into_iter().filter_map(name).collect();
    let rows = [
        (
            "API:",
            if spec.test.api == Api::Protocol { "protocol layer" } else { "transport layer" }.to_owned(),
        ),
        ("Test:", spec.test.title.to_owned()),
        ("Data layout:", if layouts.is_empty() { "(automatic)".to_owned() } else { layouts.join(",") }),
        ("Message size:", spec.size().to_string()),
        ("Window size:", spec.window.to_string()),
    ];
    let rule = format!("+{:-<1$}+", "", RULE.len() - 2);
    let rows = rows.map(|(label, value)| format!("| {label:13} {value:0$} |", RULE.len() - 18));
    format!("{rule}\n{}\n{rule}", rows.join("\n"))
}

impl Table<'_> {
    pub fn heading(&self, steps: &[Step]) -> String {
        let (output, spec) = (&self.cli.output, &steps[0].spec);
        let rank = format!("{:.1}", spec.rank);
        match self.form {
            Form::Csv => {
                let files = self.cli.batches.iter().map(|path| path.file_name().unwrap_or_default());
                let mut columns: Vec<_> = files.map(|file| quoted(&file.to_string_lossy())).collect();
                columns.extend(self.cli.sweep.is_some().then(|| "size".to_owned()));
                columns.push(format!("iterations,{rank}_percentile_lat,avg_lat,overall_lat"));
                columns.push("avg_bw,overall_bw,avg_mr,overall_mr".into());
                columns.extend(self.cli.sweep.is_some().then(|| "p50_lat,p99_lat,p99.9_lat".to_owned()));
                columns.extend(output.route.then(|| "transport,device,protocol".to_owned()));
                columns.join(",")
            }
            Form::Sweep => format!(
                "{:>10} {:>10} {:>11} {:>11} {:>11} {:>11} {:>11} {:>12}  route",
                "bytes",
                "iterations",
                "p50 (us)",
                "p99 (us)",
                "p99.9 (us)",
                "mean (us)",
                "MiB/s",
                "messages/s"
            ),
            Form::Ucx => {
                let floods = steps.iter().any(|step| step.spec.test.pattern == Pattern::Flood);
                let time = if floods { "overhead (usec)" } else { "latency (usec)" };
                let (stage, rank) = (if output.final_only { "Test" } else { "Stage" }, format!("{rank}%ile"));
                format!(
                    "{WIDE_RULE}\n\
                     |              |              |{time:^30}|   bandwidth (MB/s)  |  message rate (msg/s) |\n\
                     {RULE}\n\
                     |{stage:^14}| # iterations |{rank:^10}| average | overall |  average |  overall |  \
                     average  |  overall  |\n\
                     {RULE}"
                )
            }
        }
    }

    /// The line that names a test of a batch before its rows.
    pub fn banner(&self, step: &Step) -> Option<String> {
        let starts_sweep = || self.cli.sweep.as_ref().is_some_and(|sizes| sizes.0[0] == step.spec.size());
        match self.form {
            _ if step.names.is_empty() => None,
            Form::Ucx if !self.cli.output.final_only => {
                let name = step.name();
                Some(format!("+{name}{}", RULE.get(name.chars().count() + 1..).unwrap_or_default()))
            }
            Form::Sweep if starts_sweep() => Some(format!("{}:", step.name())),
            _ => None,
        }
    }

    pub fn interim(&self, step: &Step, thread: usize, reading: &Reading) -> Option<String> {
        match self.form {
            _ if self.cli.output.final_only || self.cli.sweep.is_some() => None,
            Form::Csv => Some(self.csv(step, reading) + if self.cli.output.route { ",,," } else { "" }),
            _ => Some(self.columns(&format!("[thread {thread}]"), reading, true)),
        }
    }

    pub fn row(&self, step: &Step, Measured { summary, route }: &Measured) -> String {
        let (output, reading, Route { transport, device, protocol, .. }) =
            (&self.cli.output, &summary.reading, route);
        let percentiles = [summary.p50_us, summary.p99_us, summary.p99_9_us];
        let route = format!("  {transport}/{device}, {protocol}");
        match self.form {
            Form::Csv if step.spec.threads > 1 && self.cli.sweep.is_none() && !output.route => {
                let (names, overall) = (step.names.iter().map(|name| quoted(name) + ","), &reading.overall);
                let figures = format!(
                    "{:.3},{:.2},{:.0}",
                    overall.latency_us, overall.mib_per_s, overall.messages_per_s
                );
                format!("{}{},{figures}", String::from_iter(names), reading.iterations)
            }
            Form::Csv => {
                let mut cells = vec![self.csv(step, reading)];
                cells.extend(
                    percentiles.iter().filter(|_| self.cli.sweep.is_some()).map(|us| format!("{us:.3}")),
                );
                cells.extend(output.route.then(|| format!("{transport},{},{protocol}", quoted(device))));
                cells.join(",")
            }
            Form::Sweep => {
                let [p50, p99, p99_9] = percentiles;
                let [size, iterations] =
                    [step.spec.size() as f64, reading.iterations as f64].map(|it| self.number(it, 0));
                let (mean, bandwidth) =
                    (reading.overall.latency_us, self.number(reading.overall.mib_per_s, 2));
                let rate = self.number(reading.overall.messages_per_s, 0);
                format!(
                    "{size:>10} {iterations:>10} {p50:11.3} {p99:11.3} {p99_9:11.3} {mean:11.3} \
                     {bandwidth:>11} {rate:>12}{route}"
                )
            }
            Form::Ucx => {
                let stage = if output.final_only { step.names.join("/") } else { "Final:".to_owned() };
                self.columns(&stage, reading, step.spec.threads == 1) + if output.route { &route } else { "" }
            }
        }
    }

    /// Without `whole`, only the overall figures, which is what UCX shows of several threads together.
    fn columns(
        &self,
        stage: &str,
        Reading { iterations, percentile_us, recent, overall }: &Reading,
        whole: bool,
    ) -> String {
        let cells = [
            (*iterations as f64, 27_usize.saturating_sub(stage.chars().count()), 0, true),
            (*percentile_us, 10, 3, whole),
            (recent.latency_us, 9, 3, whole),
            (overall.latency_us, 9, 3, true),
            (recent.mib_per_s, 11, 2, whole),
            (overall.mib_per_s, 10, 2, true),
            (recent.messages_per_s, 11, 0, whole),
            (overall.messages_per_s, 11, 0, true),
        ];
        let cells = cells.map(|(value, width, decimals, shown)| {
            format!(" {:>width$}", if shown { self.number(value, decimals) } else { String::new() })
        });
        format!("{stage}{}", cells.concat())
    }

    fn csv(&self, step: &Step, Reading { iterations, percentile_us, recent, overall }: &Reading) -> String {
        let mut cells: Vec<_> = step.names.iter().map(|name| quoted(name)).collect();
        cells.extend(self.cli.sweep.is_some().then(|| step.spec.size().to_string()));
        cells.push(format!(
            "{iterations},{percentile_us:.3},{:.3},{:.3}",
            recent.latency_us, overall.latency_us
        ));
        cells.push(format!("{:.2},{:.2}", recent.mib_per_s, overall.mib_per_s));
        cells.push(format!("{:.0},{:.0}", recent.messages_per_s, overall.messages_per_s));
        cells.join(",")
    }

    fn number(&self, value: f64, decimals: usize) -> String {
        let mut text = format!("{value:.decimals$}");
        if self.cli.output.thousands {
            let digits = text.find('.').unwrap_or(text.len());
            (1..digits).rev().filter(|at| (digits - at) % 3 == 0).for_each(|at| text.insert(at, ','));
        }
        text
    }
}

/// `text` as a cell of CSV.
fn quoted(text: &str) -> String {
    if text.contains([',', '"', '\n']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text.to_owned()
    }
}
