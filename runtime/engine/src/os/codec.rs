//! The encoding of messages between processes.

use hetrun_core::Error;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A longer packet is damaged, and must not make its reader run out of memory.
const PACKET_BYTES_MAX: usize = 1 << 28;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, bincode::config::standard())
        .expect("packets hold only types that bincode supports")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let config = bincode::config::standard().with_limit::<PACKET_BYTES_MAX>();
    let decoded = bincode::serde::decode_from_slice(bytes, config);
    decoded.map(|(value, _)| value).map_err(|error| Error::failure(error.to_string()))
}
