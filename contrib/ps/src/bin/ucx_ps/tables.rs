//! `list`, `scan`, `drop`, `save` and `verify`. A table's name is printed in quotes, with control characters escaped.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use clap::Args;
use rucx_ps::{Optimizer, Page, Result, Save, TableInfo, TableSpec};

use crate::Cluster;

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    cluster: Cluster,
}

impl List {
    pub fn run(self) -> Result<()> {
        print_tables(&self.cluster.connect()?.list_tables()?)
    }
}

#[derive(Args)]
pub struct Scan {
    #[command(flatten)]
    cluster: Cluster,
    /// The table's name
    #[arg(long)]
    table: String,
    /// Adds the optimizer's state to each line, which --rows then does not read
    #[arg(long)]
    state: bool,
}

impl Scan {
    pub fn run(self) -> Result<()> {
        let mut client = self.cluster.connect()?;
        let table = client.open_table(&self.table)?;
        for page in client.scan(&table)? {
            let page = page?;
            if !print(|out| self.write_page(out, table.spec(), &page))? {
                break;
            }
        }
        Ok(())
    }

    fn write_page(&self, out: &mut dyn Write, spec: &TableSpec, page: &Page) -> io::Result<()> {
        let state_len = if self.state { spec.state_len() } else { 0 };
        for (position, (key, row)) in page.keys.iter().zip(page.rows.chunks(spec.dimension)).enumerate() {
            write!(out, "{key}")?;
            let state = &page.state[position * state_len..][..state_len];
            // These are the fewest digits that read back as the same number.
            row.iter().chain(state).try_for_each(|value| write!(out, " {value:?}"))?;
            writeln!(out)?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct DropTable {
    #[command(flatten)]
    cluster: Cluster,
    /// The table's name
    #[arg(long)]
    table: String,
}

impl DropTable {
    pub fn run(self) -> Result<()> {
        self.cluster.connect()?.drop_table(&self.table)?;
        Ok(writeln!(io::stdout(), "table {:?} is dropped", self.table)?)
    }
}

#[derive(Args)]
pub struct SaveTo {
    #[command(flatten)]
    cluster: Cluster,
    /// The file. An earlier one is replaced only once the new one is whole
    #[arg(long, value_name = "SAVE")]
    to: PathBuf,
    /// A table's name, which may be repeated [default: all]
    #[arg(long)]
    table: Vec<String>,
}

impl SaveTo {
    pub fn run(self) -> Result<()> {
        let mut client = self.cluster.connect()?;
        let save = if self.table.is_empty() {
            client.save(&self.to)
        } else {
            client.save_tables(&self.to, &self.table)
        };
        print_save(&save?)
    }
}

#[derive(Args)]
pub struct Verify {
    /// The file
    save: PathBuf,
}

impl Verify {
    pub fn run(self) -> Result<()> {
        let save = Save::open(&self.save)?;
        save.verify()?;
        print_save(&save)
    }
}

fn print_save(save: &Save) -> Result<()> {
    if !save.is_snapshot() {
        eprintln!("ucx_ps: tables were written during this save, so its rows are not all of one moment");
    }
    print_tables(&save.tables())
}

fn print_tables(tables: &[TableInfo]) -> Result<()> {
    let write = |out: &mut dyn Write| {
        writeln!(out, "{:>12}  {:>9}  {:32}  {:10}  name", "rows", "dimension", "optimizer", "status")?;
        tables.iter().try_for_each(|TableInfo { spec, rows, is_whole, .. }| {
            let optimizer = match spec.optimizer {
                Optimizer::Sgd { rate } => format!("sgd,rate={rate:?}"),
                Optimizer::Adagrad { rate, epsilon } => format!("adagrad,rate={rate:?},epsilon={epsilon:?}"),
                other => format!("{other:?}"),
            };
            let status = if *is_whole { "whole" } else { "incomplete" };
            writeln!(out, "{rows:12}  {:9}  {optimizer:32}  {status:10}  {:?}", spec.dimension, spec.name)
        })
    };
    print(write).map(drop)
}

/// Writes to standard output, and returns whether anyone still reads it. A reader such as `head` may leave early.
fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<bool> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(rucx_ps::Error::from(error).context("cannot write to standard output")),
    }
}
