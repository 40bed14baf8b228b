//! PCI addresses, the key that joins one source of facts about a GPU to another.

use std::fmt;
use std::str::FromStr;

use nom::Parser;
use nom::character::complete::{char, hex_digit1};
use nom::combinator::{all_consuming, map_res, opt};
use nom::sequence::preceded;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::syntax::SyntaxError;

/// A PCI address. It displays as `0000:c1:00.0`, and orders as the bus does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PciAddress {
    #[doc(hidden)]
    pub domain: u32,
    #[doc(hidden)]
    pub bus: u8,
    #[doc(hidden)]
    pub device: u8,
    #[doc(hidden)]
    pub function: u8,
}

fn fields(input: &str) -> nom::IResult<&str, (u32, u32, Option<u32>, u32)> {
    let hex = || map_res(hex_digit1, |digits| u32::from_str_radix(digits, 16));
    let after = |mark| preceded(char(mark), hex());
    all_consuming((hex(), after(':'), opt(after(':')), after('.'))).parse(input)
}

impl FromStr for PciAddress {
    type Err = SyntaxError;

    /// Reads `0000:c1:00.0`, `c1:00.0` or NVML's `00000000:C1:00.0`.
    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let (domain, bus, device, function) = match fields(text.trim()) {
            Ok((_, (domain, bus, Some(device), function))) => (domain, bus, device, function),
            Ok((_, (bus, device, None, function))) => (0, bus, device, function),
            Err(_) => (0, u32::MAX, 0, 0),
        };
        if bus > 0xff || device > 0x1f || function > 7 {
            return Err(SyntaxError::new(text, 0, "expected a PCI address such as 0000:c1:00.0"));
        }
        Ok(Self { domain, bus: bus as u8, device: device as u8, function: function as u8 })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function}")
    }
}

impl Serialize for PciAddress {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for PciAddress {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(|error: SyntaxError| serde::de::Error::custom(error.message()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_kernels() {
        for text in ["0000:c1:00.0", "c1:00.0", "00000000:C1:00.0\n"] {
            assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), "0000:c1:00.0");
        }
        for text in ["", "c1:00", "0000:1c1:00.0", "0000:c1:20.0", "0000:c1:00.8"] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }
}
