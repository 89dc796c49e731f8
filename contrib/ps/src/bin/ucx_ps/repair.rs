//! `reset` and `restore`: making a table whole again, on purpose.
//!
//! The rows are read and checked before any shard is changed, so a bad file costs no data.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use rucx_ps::rpc::ConnectionOptions;
use rucx_ps::{Client, Error, Loader, Result, TableSpec};
use ucp::Config;

use crate::{Credentials, invalid};

/// How many values go to the shards in one call.
const VALUES_AT_ONCE: usize = 1 << 20;
/// A slot that takes the longest row, and its key.
const SLOT_CAPACITY: usize = rucx_ps::rpc::Rows::CHUNK + 64;

#[derive(Args)]
struct Target {
    /// Every shard's HOST:PORT, in order, with commas between
    #[arg(long)]
    shards: String,
    #[command(flatten)]
    credentials: Credentials,
    /// The table's name. At least one shard must still have it
    #[arg(long)]
    table: String,
}

#[derive(Args)]
pub struct Reset {
    #[command(flatten)]
    target: Target,
    /// A file with a line for each row: its key and its values, with spaces or commas between
    #[arg(long, value_name = "FILE")]
    rows: Option<PathBuf>,
}

impl Reset {
    pub fn run(self) -> Result<()> {
        self.target.fill(self.rows.as_deref(), Client::reload_table)
    }
}

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    target: Target,
    /// A file with a line for each row: its key and its values, with spaces or commas between. A lost row that it
    /// lacks becomes zeros
    #[arg(long, value_name = "FILE")]
    rows: PathBuf,
}

impl Restore {
    pub fn run(self) -> Result<()> {
        self.target.fill(Some(&self.rows), Client::restore_table)
    }
}

impl Target {
    fn fill(
        &self,
        rows: Option<&Path>,
        begin: for<'a> fn(&'a mut Client, &TableSpec) -> Result<Loader<'a>>,
    ) -> Result<()> {
        let mut options = ConnectionOptions::default();
        (options.shape.lanes, options.shape.slots, options.shape.capacity) = (1, 1, SLOT_CAPACITY);
        options.secret = self.credentials.secret()?;
        let deployment = self.credentials.deployment(&self.shards)?;
        let mut client = Client::connect(&crate::context(Config::from_env()?)?, &deployment, options)?;
        let spec = client.table_spec(&self.table)?;
        let file = rows.map(|path| open_checked(path, &spec).map_err(|error| error.context(path.display())));
        let (file, mut loader, mut count) = (file.transpose()?, begin(&mut client, &spec)?, 0);
        if let Some(file) = &file {
            read_rows(file, &spec, |keys, rows| {
                count += keys.iter().filter(|&&key| loader.needs(key)).count();
                loader.put(keys, rows)
            })?;
        }
        loader.finish()?;
        Ok(writeln!(io::stdout(), "table {:?} is whole; {count} rows were written", self.table)?)
    }
}

fn open_checked(path: &Path, spec: &TableSpec) -> Result<File> {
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
