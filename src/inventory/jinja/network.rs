//! The address filters of `ansible.utils`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Value};

use super::filters::defined;
use super::language::invalid;

pub fn add_to(environment: &mut Environment<'static>) {
    environment.add_filter("ipwrap", |value: Value| each(&value, &|value| Ok(wrap(value))));
    for (name, v4, v6) in [("ipaddr", true, true), ("ipv4", true, false), ("ipv6", false, true)] {
        let is_of_family = move |net: &IpNet| if net.addr().is_ipv4() { v4 } else { v6 };
        environment.add_filter(name, move |value: Value, query: Option<Value>| {
            each(&value, &|value| match parse(value).filter(is_of_family) {
                Some(net) => Ok(answer(value, net, query.as_ref())?.unwrap_or_else(|| false.into())),
                None => Ok(false.into()),
            })
        });
    }
    environment.add_filter("ipmath", |value: Value, amount: i64| {
        let address = parse(defined(&value)?).and_then(|net| offset(net.addr(), amount));
        address.map(|address| address.to_string()).ok_or_else(|| invalid("ipmath needs an address"))
    });
    environment.add_filter("nthhost", |value: Value, index: i64| {
        let address = parse(defined(&value)?).and_then(|net| nth(net, index));
        address
            .map(|address| address.to_string())
            .ok_or_else(|| invalid("nthhost needs a network with that many hosts"))
    });
}

/// Given a list, these filters drop the items that do not qualify.
fn each(value: &Value, filter: &dyn Fn(&Value) -> Result<Value, Error>) -> Result<Value, Error> {
    if !matches!(defined(value)?.kind(), ValueKind::Seq | ValueKind::Iterable) {
        return filter(value);
    }
    value
        .try_iter()?
        .map(|item| filter(&item))
        .filter(|answer| !answer.as_ref().is_ok_and(|item| !item.is_true()))
        .collect()
}

fn wrap(value: &Value) -> Value {
    match value.as_str().and_then(|text| text.parse::<Ipv6Addr>().ok()) {
        Some(_) => format!("[{value}]").into(),
        None => value.clone(),
    }
}

fn parse(value: &Value) -> Option<IpNet> {
    let text = value.as_str()?;
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

fn answer(value: &Value, net: IpNet, query: Option<&Value>) -> Result<Option<Value>, Error> {
    let text = |value: &dyn ToString| Value::from(value.to_string());
    let query = query.map(Value::to_string).unwrap_or_default();
    let single = net.prefix_len() == net.max_prefix_len();
    let is_network = !single && net.addr() == net.network();
    let private = match net.addr() {
        IpAddr::V4(address) => address.is_private(),
        IpAddr::V6(address) => address.is_unique_local(),
    };
    Ok(match query.as_str() {
        "" => Some(value.clone()),
        "address" => (!is_network).then(|| text(&net.addr())),
        "host" => (!is_network).then(|| text(&net)),
        "net" => is_network.then(|| text(&net)),
        "subnet" => Some(text(&net.trunc())),
        "network" => Some(text(&net.network())),
        "netmask" => Some(text(&net.netmask())),
        "prefix" => Some(net.prefix_len().into()),
        "private" => private.then(|| value.clone()),
        "public" => (!private && !net.addr().is_loopback()).then(|| value.clone()),
        "wrap" => Some(wrap(value)),
        _ => match (query.parse::<i64>(), query.parse::<IpNet>()) {
            (Ok(index), _) => nth(net, index).map(|address| format!("{address}/{}", net.prefix_len()).into()),
            (_, Ok(outer)) => outer.contains(&net).then(|| value.clone()),
            _ => return Err(invalid(format!("the ipaddr query `{query}` is not supported"))),
        },
    })
}

/// A negative index counts from the end.
fn nth(net: IpNet, index: i64) -> Option<IpAddr> {
    let address = if index < 0 { offset(net.broadcast(), index + 1) } else { offset(net.network(), index) };
    address.filter(|address| net.contains(address))
}

fn offset(address: IpAddr, amount: i64) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(address) => {
            Ipv4Addr::from_bits(address.to_bits().checked_add_signed(amount.try_into().ok()?)?).into()
        }
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits().checked_add_signed(amount.into())?).into(),
    })
}
