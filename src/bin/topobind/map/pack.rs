//! `topobind map pack` and `topobind map convert`.

use std::path::PathBuf;

use serde::{Serialize, Serializer};
use topobind::pmix_map::readers::{PMI_VALUE_SIZE, within_pmi};
use topobind::pmix_map::{Dialect, ProcessMap};

use super::{ListingArgs, MapArgs, Report};
use crate::failure::Failure;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Each rank's node number or host name, between blanks or commas; what `srun -l hostname` prints; a host file of Hydra or Open MPI; or a rank file of Open MPI
    #[arg(default_value = "-")]
    file: PathBuf,
    #[command(flatten)]
    listing: ListingArgs,
    /// The dialect to write
    #[arg(long, value_enum, default_value_t)]
    dialect: DialectName,
}

#[derive(clap::Args)]
pub struct ConvertArgs {
    #[command(flatten)]
    map: MapArgs,
    /// The dialect to write
    #[arg(long, visible_alias = "to", value_enum, default_value_t)]
    dialect: DialectName,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum DialectName {
    /// As Slurm's pmix plugin writes it. Every MPI library reads it
    #[default]
    Classic,
    /// With repeats and bare nodes, for MPICH 4.1 and later
    Mpich,
    /// The JSON task map of Flux's RFC 34
    Flux,
}

impl From<DialectName> for Dialect {
    fn from(name: DialectName) -> Self {
        match name {
            DialectName::Classic => Self::Classic,
            DialectName::Mpich => Self::Mpich,
            DialectName::Flux => Self::Flux,
        }
    }
}

pub fn run(args: Args, json: bool) -> Result<(), Failure> {
    let listing = args.listing.read(&args.file)?;
    print(Text(Some(&listing.map), args.dialect.into()), listing.hosts, json)
}

pub fn convert(args: ConvertArgs, json: bool) -> Result<(), Failure> {
    print(Text(args.map.read()?.as_ref(), args.dialect.into()), None, json)
}

/// A map, or "unknown", in a dialect.
pub struct Text<'a>(pub Option<&'a ProcessMap>, pub Dialect);

impl std::fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self(Some(map), dialect) => map.display(dialect).fmt(f),
            Self(None, Dialect::Flux) => f.write_str("[]"),
            Self(None, _) => Ok(()),
        }
    }
}

impl Serialize for Text<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Serialize)]
pub struct Packed<'a> {
    dialect: &'static str,
    map: Text<'a>,
    fits_pmi: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    hosts: Option<Vec<String>>,
}

impl<'a> Packed<'a> {
    pub fn new(text: Text<'a>, hosts: Option<Vec<String>>) -> Self {
        let Text(map, dialect) = text;
        let fits_pmi = map.is_none_or(|map| within_pmi(map, dialect).is_some());
        Self { dialect: dialect.into(), map: text, fits_pmi, hosts }
    }

    /// Prints the map, and warns if PMI could not carry it.
    pub fn print(&self) -> Result<(), Failure> {
        output::line(&self.map)?;
        if !self.fits_pmi && self.map.1 != Dialect::Flux {
            log::warn!(
                "the map is complete, but too long for PMI's {PMI_VALUE_SIZE} bytes; \
                 `topobind map check` looks for a shorter form"
            );
        }
        Ok(())
    }
}

fn print(text: Text<'_>, hosts: Option<Vec<String>>, json: bool) -> Result<(), Failure> {
    let (map, packed) = (text.0, Packed::new(text, hosts));
    if json { output::json(&Report::new(map, packed)) } else { packed.print() }
}
