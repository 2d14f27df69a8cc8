//! RabbitMQ, over AMQP 0-9-1.

mod consumer;
mod properties;
mod publisher;
mod topology;

use async_trait::async_trait;
use lapin::uri::{AMQPUri, AMQPUserInfo};
use lapin::{AsyncTcpStream, Connection, ConnectionProperties};
use percent_encoding::percent_decode_str;
use postroad_core::BoxError;

use self::topology::Topology;
use crate::{Address, Binding, Receiver, Sender, Terms, Transport, Trouble};

/// In seconds. A connection that is silent for two of them is dead.
const HEARTBEAT: u16 = 10;

pub(crate) struct RabbitMq {
    address: Address,
    topology: Topology,
}

impl RabbitMq {
    pub fn open(url: &str, listens: bool) -> Result<Self, BoxError> {
        let address = Address::parse(url, url.starts_with("amqps:"), &Topology::PARAMETERS)?;
        address.host()?;
        Ok(Self { topology: Topology::of(&address, listens)?, address })
    }

    async fn connect(&self, terms: &Terms) -> Result<Connection, Trouble> {
        let (address, mut uri) = (&self.address, AMQPUri::default());
        uri.authority.host = address.host()?;
        uri.authority.port = address.url.port().unwrap_or(if address.is_tls { 5671 } else { 5672 });
        if let Some((username, password)) = address.login() {
            uri.authority.userinfo = AMQPUserInfo { username, password };
        }
        if let Some(vhost) = address.url.path().strip_prefix('/').filter(|vhost| !vhost.is_empty()) {
            uri.vhost = percent_decode_str(vhost).decode_utf8()?.into();
            properties::short("the virtual host", &uri.vhost)?;
        }
        uri.query.heartbeat = Some(HEARTBEAT);
        let tls =
            if address.is_tls { Some(lapin::tcp::RustlsConnector::from(address.tls().await?)) } else { None };
        let options = ConnectionProperties::default().with_connection_name(terms.name.as_str().into());
        let runtime = lapin::runtime::default_runtime()?;
        let connecting = Connection::connector(
            uri,
            runtime,
            async move |uri: AMQPUri, runtime| {
                let server = runtime.to_socket_addrs((uri.authority.host.clone(), uri.authority.port));
                let stream = AsyncTcpStream::connect(&runtime, server).await?;
                match &tls {
                    Some(tls) => Ok(stream.into_rustls(tls, &uri.authority.host).await?),
                    None => Ok(stream),
                }
            },
            options,
        );
        Ok(connecting.await?)
    }
}

#[async_trait]
impl Transport for RabbitMq {
    fn describe(&self) -> String {
        self.address.shown(&["queue", "exchange", "routing_key"])
    }

    async fn sender(&self, terms: &Terms) -> Result<Box<dyn Sender>, Trouble> {
        let connection = self.connect(terms).await?;
        if !terms.replies_only {
            self.topology.ensure(&connection, terms.declare).await?;
        }
        Ok(Box::new(publisher::Publisher::new(connection, self.topology.clone())))
    }

    async fn receiver(&self, terms: &Terms) -> Result<Box<dyn Receiver>, Trouble> {
        let connection = self.connect(terms).await?;
        self.topology.ensure(&connection, terms.declare).await?;
        Ok(Box::new(consumer::Consumer::start(connection, self.topology.clone(), terms.declare).await?))
    }

    fn binding(&self) -> Binding {
        Binding::Amqp
    }

    fn address(&self) -> Option<String> {
        self.topology.queue.as_ref().map(|queue| format!("queue:{queue}"))
    }
}
