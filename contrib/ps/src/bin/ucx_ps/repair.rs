//! `reset` and `restore`: making a table whole again, on purpose.
//!
//! The rows are read and checked before any shard is changed, so a bad file costs no data.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use rucx_ps::{Client, Error, Loader, Result, Save, TableSpec};

use crate::{Cluster, invalid};

/// How many values go to the shards in one call.
const VALUES_AT_ONCE: usize = 1 << 20;

#[derive(Args)]
pub struct Reset {
    #[command(flatten)]
    cluster: Cluster,
    /// The table's name. At least one shard must still have it
    #[arg(long)]
    table: String,
    /// A file with a line for each row: its key and its values, with spaces or commas between
    #[arg(long, value_name = "FILE")]
    rows: Option<PathBuf>,
}

impl Reset {
    pub fn run(self) -> Result<()> {
        fill(&self.cluster, &self.table, self.rows.as_deref(), Client::reload_table)
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("source").args(["from", "rows"]).required(true)))]
pub struct Restore {
    #[command(flatten)]
    cluster: Cluster,
    /// A save, from any number of shards. Every shard goes back to it
    #[arg(long, value_name = "SAVE")]
    from: Option<PathBuf>,
    /// With --from, fills only the shards that have lost their part, and keeps the others' rows
    #[arg(long)]
    lost_only: bool,
    /// A table's name. With --from it may be repeated [default: all in the save]
    #[arg(long)]
    table: Vec<String>,
    /// A file with a line for each row: its key and its values, with spaces or commas between. It fills only the
    /// shards that have lost their part, and a lost row that it lacks becomes zeros
    #[arg(long, value_name = "FILE", requires = "table")]
    rows: Option<PathBuf>,
}

impl Restore {
    pub fn run(self) -> Result<()> {
        match (&self.from, &self.table[..]) {
            (Some(path), _) => self.restore_save(path),
            (None, [table]) => fill(&self.cluster, table, self.rows.as_deref(), Client::restore_table),
            (None, _) => Err(invalid("--rows has the rows of one table, so give --table once")),
        }
    }

    fn restore_save(&self, path: &Path) -> Result<()> {
        let save = Save::open(path)?;
        let save = if self.table.is_empty() { save } else { save.select(&self.table)? };
        let mut client = self.cluster.connect()?;
        let counts = if self.lost_only { client.restore_lost(&save) } else { client.restore(&save) }?;
        save.tables().iter().zip(counts).try_for_each(|(table, count)| report(&table.spec.name, count))
    }
}

fn fill(
    cluster: &Cluster,
    name: &str,
    rows: Option<&Path>,
    begin: for<'a> fn(&'a mut Client, &TableSpec) -> Result<Loader<'a>>,
) -> Result<()> {
    let mut client = cluster.connect()?;
    let spec = client.table_spec(name)?;
    let file = rows.map(|path| open_checked(path, &spec).map_err(|error| error.context(path.display())));
    let (file, mut loader, mut count) = (file.transpose()?, begin(&mut client, &spec)?, 0);
    if let Some(file) = &file {
        read_rows(file, &spec, |keys, rows| {
            count += keys.iter().filter(|&&key| loader.needs(key)).count();
            loader.put(keys, rows)
        })?;
    }
    loader.finish()?;
    report(name, count)
}

fn report(name: &str, count: usize) -> Result<()> {
    Ok(writeln!(io::stdout(), "table {name:?} is whole; {count} rows were written")?)
}

fn open_checked(path: &Path, spec: &TableSpec) -> Result<File> {
    if path.is_file() && Save::open(path).is_ok() {
        return Err(invalid("it is a save, and not text: give it to `restore --from`"));
    }
    let mut file = File::open(path)?;
    read_rows(&file, spec, |_, _| Ok(()))?;
    file.rewind().map_err(|error| Error::from(error).context("it is read twice, and so cannot be a pipe"))?;
    Ok(file)
}

/// Gives `take` the keys and rows of `file`, some at a time.
fn read_rows(
    file: &File,
    spec: &TableSpec,
    mut take: impl FnMut(&[u64], &[f32]) -> Result<()>,
) -> Result<()> {
    let (mut keys, mut rows, dimension) = (Vec::new(), Vec::new(), spec.dimension);
    for (number, line) in (1u64..).zip(BufReader::new(file).lines()) {
        let line = line?;
        let words = line.trim_start_matches('\u{feff}').split(|it: char| it == ',' || it.is_whitespace());
        let mut words = words.filter(|word| !word.is_empty());
        let Some(key) = words.next() else { continue };
        match (key.parse(), words.map(str::parse).collect::<Result<Vec<f32>, _>>()) {
            (Ok(key), Ok(row)) if row.len() == dimension => {
                keys.push(key);
                rows.extend(row);
            }
            _ => return Err(invalid(format!("line {number} is not a key and {dimension} numbers"))),
        }
        if rows.len() >= VALUES_AT_ONCE {
            take(&std::mem::take(&mut keys), &std::mem::take(&mut rows))?;
        }
    }
    take(&keys, &rows)
}
