//! A GPU's NVLinks. Each call is a round trip to the driver, so fields are asked for in batches.

use super::api::{self, function};
use super::device::text;
use super::{Device, Result};

/// The NVLinks of a GPU that are up. One that sleeps to save power counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NvLinks {
    pub up: Vec<u32>,
    /// Whether the driver says that they all lead to switches.
    pub all_switched: bool,
}

/// What an NVLink leads to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FarEnd {
    /// A GPU at this PCI address.
    Gpu(String),
    Switch,
    /// A POWER processor.
    Cpu,
    /// The driver does not say. It may still give an address.
    Unknown(Option<String>),
}

impl Device<'_> {
    /// Links can also be asked about one by one, so only a lost GPU is an error here.
    fn link_fields(&self, asked: &[(u32, u32)]) -> Result<Vec<Option<u64>>> {
        match self.fields(asked) {
            Err(error) if !error.is_lost() => Ok(vec![None; asked.len()]),
            answers => answers,
        }
    }

    pub fn nvlinks(&self) -> Result<NvLinks> {
        let mut asked = vec![(api::FIELD_LINK_COUNT, 0), (api::FIELD_SWITCH_LINKS, 0)];
        asked.extend((0..api::MAX_LINKS).map(|link| (api::FIELD_LINK_STATE, link)));
        let answers = self.link_fields(&asked)?;
        let (count, to_switches, states) = (answers[0], answers[1], &answers[2..]);
        let up: Vec<u32> = if count == Some(0) || states.iter().any(Option::is_some) {
            let is_up = |state: u64| state != u64::from(api::LINK_INACTIVE);
            (0..api::MAX_LINKS).filter(|&link| states[link as usize].is_some_and(is_up)).collect()
        } else {
            self.nvlinks_one_by_one()?
        };
        let all_switched = to_switches.is_some_and(|count| count >= up.len() as u64);
        Ok(NvLinks { up, all_switched })
    }

    /// For drivers that have no field for a link's state.
    fn nvlinks_one_by_one(&self) -> Result<Vec<u32>> {
        let mut up = Vec::new();
        for link in 0..api::MAX_LINKS {
            match self.of_link(function!(self.nvml, nvmlDeviceGetNvLinkState), link) {
                Ok(api::ENABLED) => up.push(link),
                Ok(_) => {}
                // The numbers of the links that exist may have gaps.
                Err(error) if error.is_unsupported() || error.status == api::INVALID_ARGUMENT => {}
                Err(error) => return Err(error),
            }
        }
        Ok(up)
    }

    /// Where each of these links leads.
    pub(crate) fn far_ends(&self, links: &NvLinks) -> Vec<FarEnd> {
        let end = |&link| if links.all_switched { FarEnd::Switch } else { self.far_end(link) };
        links.up.iter().map(end).collect()
    }

    fn far_end(&self, link: u32) -> FarEnd {
        let address = self
            .of_link(function!(self.nvml, nvmlDeviceGetNvLinkRemotePciInfo_v2), link)
            .ok()
            .map(|info| text(&info.busId));
        match (
            self.of_link(function!(self.nvml, nvmlDeviceGetNvLinkRemoteDeviceType), link),
            address,
        ) {
            (Ok(api::FAR_END_GPU), Some(address)) => FarEnd::Gpu(address),
            (Ok(api::FAR_END_CPU), _) => FarEnd::Cpu,
            (Ok(api::FAR_END_SWITCH), _) => FarEnd::Switch,
            (_, address) => FarEnd::Unknown(address),
        }
    }

    /// For each link that has counters: the sum of its replays, recoveries and bad packets.
    pub fn nvlink_errors(&self, links: &NvLinks) -> Result<Vec<(u32, u64)>> {
        // Each generation moved them: from a call of their own, to fields, to other fields.
        const FIELDS: [u32; 5] = [
            api::FIELD_REPLAYS,
            api::FIELD_RECOVERIES,
            api::FIELD_CRC,
            api::FIELD_RECOVERY_EVENTS,
            api::FIELD_RECEIVE_ERRORS,
        ];
        const COUNTERS: [u32; 4] =
            [api::LINK_REPLAYS, api::LINK_RECOVERIES, api::LINK_FLIT_CRC, api::LINK_DATA_CRC];
        let asked: Vec<(u32, u32)> =
            links.up.iter().flat_map(|&link| FIELDS.map(|field| (field, link))).collect();
        if asked.is_empty() {
            return Ok(Vec::new());
        }
        let sum =
            |counts: &[Option<u64>]| counts.iter().flatten().copied().reduce(u64::saturating_add);
        let total = |(&link, fields): (&u32, &[Option<u64>])| {
            let counter = |counter| {
                self.counter(function!(self.nvml, nvmlDeviceGetNvLinkErrorCounter), link, counter)
                    .ok()
            };
            Some((link, sum(fields).or_else(|| sum(&COUNTERS.map(counter)))?))
        };
        Ok(links
            .up
            .iter()
            .zip(self.link_fields(&asked)?.chunks(FIELDS.len()))
            .filter_map(total)
            .collect())
    }
}
