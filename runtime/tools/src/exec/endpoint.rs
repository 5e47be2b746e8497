//! Chooses `MASTER_ADDR` and `MASTER_PORT`, on the node of worker 0.

use std::net::{Ipv4Addr, TcpListener, ToSocketAddrs};

use hetrun_core::{Error, cannot};
use hetrun_engine::os::proc;

use super::messages::Endpoint;

/// An address at which the job's other nodes can reach this one.
pub(super) fn address(is_one_node: bool) -> String {
    if is_one_node {
        return Ipv4Addr::LOCALHOST.to_string();
    }
    let host = proc::host();
    // Many systems give their own name a loopback address, and containers' names mean nothing.
    let is_known =
        (&*host, 0).to_socket_addrs().is_ok_and(|mut all| all.any(|a| !a.ip().is_loopback()));
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let mut outward =
        interfaces.map(|interface| interface.ip()).filter(|ip| ip.is_ipv4() && !ip.is_loopback());
    outward.next().filter(|_| !is_known).map_or(host, |ip| ip.to_string())
}

/// A port that is free now. Each attempt gets its own, and so a store that no worker of an
/// earlier one has written to.
pub(super) fn fresh(address: &str) -> Result<Endpoint, Error> {
    let local = address.parse().ok().filter(Ipv4Addr::is_loopback).unwrap_or(Ipv4Addr::UNSPECIFIED);
    let free = TcpListener::bind((local, 0)).and_then(|listener| listener.local_addr());
    Ok(Endpoint { address: address.into(), port: free.map_err(cannot("find a free port"))?.port() })
}
