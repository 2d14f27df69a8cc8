//! Brokers, each with a login, with TLS on a second port, and with a limit of 1 MiB on a message. Kafka and AWS are
//! stand-ins, and have neither.

mod kafka;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, OnceLock};

use postroad_core::lock;

use self::kafka::Kafka;
use super::ports::Port;
use super::programs::{self, run};
use super::sandbox::Sandbox;
use super::tls;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BrokerKind {
    RabbitMq,
    Nats,
    Redis,
    Mqtt,
    Kafka,
    Aws,
}

/// moto's server, with its FIFO queues made to do as SQS documents. By itself it skips to the last of a group's
/// messages that have become visible again, and a long poll does not see which groups others have taken meanwhile.
/// Its clock stands still for each look, or a group could become visible between the correction and the look.
const MOTO: &str = r#"
import threading, time
from moto.server import main
from moto.sqs import models
from moto.sqs.models import Queue, SQSBackend
lock, receive = threading.RLock(), SQSBackend.receive_message
clock, look = models.unix_time_millis, threading.local()
models.unix_time_millis = lambda: getattr(look, 'began', None) or clock()
def in_order(self, queue_name, count, wait, *others, **named):
    end = time.monotonic() + wait
    while True:
        with lock:
            look.began = clock()
            pending = self.get_queue(queue_name).pending_messages
            busy = {message.group_id for message in pending if not message.visible}
            pending -= {message for message in pending if message.group_id not in busy}
            found = receive(self, queue_name, count, 0, *others, **named)
            look.began = None
        if found or time.monotonic() >= end:
            return found
        time.sleep(0.05)
def locked(call):
    def alone(*arguments, **named):
        with lock:
            return call(*arguments, **named)
    return alone
SQSBackend.receive_message = in_order
Queue.add_message, Queue.delete_message = locked(Queue.add_message), locked(Queue.delete_message)
SQSBackend.change_message_visibility = locked(SQSBackend.change_message_visibility)
main()
"#;

/// A Python that has `moto`, `pika` and `cloudevents`.
pub fn python() -> Option<PathBuf> {
    programs::server("postroad-test-python", "POSTROAD_TEST_PYTHON")
}

#[derive(Debug)]
pub struct Broker {
    kind: BrokerKind,
    program: PathBuf,
    server: Option<Child>,
    kafka: Option<Kafka>,
    sandbox: Sandbox,
    /// Plain, TLS, and two for Erlang.
    ports: [Port; 4],
}

impl Broker {
    pub const LOGIN: &str = "app:s3cret";

    /// The one of its kind for all tests of this process that do not interrupt it.
    pub fn shared(kind: BrokerKind) -> Option<&'static Self> {
        static SHARED: Mutex<BTreeMap<BrokerKind, &OnceLock<Option<Broker>>>> = Mutex::new(BTreeMap::new());
        let cell = *lock(&SHARED).entry(kind).or_insert_with(|| Box::leak(Box::default()));
        cell.get_or_init(|| Self::start(kind)).as_ref()
    }

    pub fn start(kind: BrokerKind) -> Option<Self> {
        let program = match kind {
            BrokerKind::RabbitMq => programs::server("postroad-test-rabbitmq", "POSTROAD_TEST_RABBITMQ")?,
            BrokerKind::Nats => programs::server("nats-server", "POSTROAD_TEST_NATS")?,
            BrokerKind::Redis => programs::server("redis-server", "POSTROAD_TEST_REDIS")?,
            BrokerKind::Mqtt => programs::server("mosquitto", "POSTROAD_TEST_MOSQUITTO")?,
            BrokerKind::Kafka => PathBuf::new(),
            BrokerKind::Aws => python()?,
        };
        let (sandbox, ports) = (Sandbox::new(), std::array::from_fn(|_| Port::reserve()));
        run(sandbox.command("mkdir").arg("data"));
        tls::certify(&sandbox, &programs::openssl()?);
        let kafka = (kind == BrokerKind::Kafka).then(Kafka::start);
        let mut broker = Self { kind, program, server: None, kafka, sandbox, ports };
        broker.configure()?;
        broker.revive();
        Some(broker)
    }

    pub fn port(&self) -> u16 {
        self.kafka.as_ref().map_or(self.ports[0].number, |kafka| kafka.port)
    }

    /// The URL of its queue, subject, stream or topic of this name, by way of a port.
    pub fn url_at(&self, port: u16, name: &str) -> String {
        let server = format!("{}@127.0.0.1:{port}", Self::LOGIN);
        match self.kind {
            BrokerKind::RabbitMq => format!("amqp://{server}?queue={name}"),
            BrokerKind::Nats => format!("nats://{server}?subject={name}"),
            BrokerKind::Redis => format!("redis://{server}?stream={name}"),
            BrokerKind::Mqtt => format!("mqtt://{server}?topic={name}&client_id={name}"),
            BrokerKind::Kafka => format!(
                "kafka://127.0.0.1:{port}?topic={name}&session.timeout.ms=3000&heartbeat.interval.ms=300"
            ),
            BrokerKind::Aws => {
                format!("sqs://{}@{name}?region=us-east-1&endpoint=http://127.0.0.1:{port}", Self::LOGIN)
            }
        }
    }

    pub fn url(&self, name: &str) -> String {
        self.url_at(self.port(), name)
    }

    /// With a certificate of the client's, which the server asks for.
    pub fn tls_url(&self, name: &str) -> String {
        let port = self.ports[usize::from(self.kind != BrokerKind::Nats)].number;
        let [ca, cert, key] =
            [tls::CA_FILE, "data/server.crt", "data/server.key"].map(|file| self.file(file));
        format!("{}&ca={ca}&cert={cert}&key={key}", self.url_at(port, name).replacen("://", "s://", 1))
    }

    /// As `kill -9` does. Mosquitto is asked to stop, since it confirms a message before it saves it.
    pub fn kill(&mut self) {
        self.kafka.iter().for_each(|kafka| kafka.set_up(false));
        let Some(mut server) = self.server.take() else { return };
        let order = match self.kind {
            BrokerKind::RabbitMq => format!("kill -s KILL {}", self.sandbox.read("pid")),
            BrokerKind::Mqtt => format!("kill -s TERM {}", server.id()),
            _ => format!("kill -s KILL {}", server.id()),
        };
        run(Command::new("sh").args(["-c", &order]));
        server.wait().expect("cannot wait for the broker");
    }

    pub fn revive(&mut self) {
        let port = self.port().to_string();
        let (arguments, ready): (&[&str], _) = match self.kind {
            BrokerKind::RabbitMq => (&[], "Server startup complete"),
            BrokerKind::Nats => (&["-c", "broker.conf"], "Server is ready"),
            BrokerKind::Redis => (&["broker.conf"], "Ready to accept connections"),
            BrokerKind::Mqtt => (&["-c", "broker.conf"], " running"),
            BrokerKind::Aws => (&["-c", MOTO, "-H", "127.0.0.1", "-p", &port], "Running on"),
            BrokerKind::Kafka => return self.kafka.iter().for_each(|kafka| kafka.set_up(true)),
        };
        let command = || {
            let mut command = self.command(self.program.clone());
            command.args(arguments);
            command
        };
        self.server = Some(self.sandbox.serve(command, |_| self.sandbox.read("log").contains(ready)));
    }

    /// Runs `rabbitmqctl` on this server.
    pub fn control(&self, words: &str) -> String {
        run(self.command(self.program.with_file_name("rabbitmqctl")).args(words.split(' ')))
    }

    fn file(&self, name: &str) -> String {
        self.sandbox.path(name).display().to_string()
    }

    fn command(&self, program: PathBuf) -> Command {
        if self.kind == BrokerKind::Aws {
            let mut command = self.sandbox.own_command(program);
            command.env("AWS_EC2_METADATA_DISABLED", "true");
            return command;
        }
        let (mut command, [.., peers, names]) = (self.sandbox.command(program), &self.ports);
        let files = [
            ("CONFIG_FILE", "broker.conf"),
            ("MNESIA_BASE", "data"),
            ("LOG_BASE", "data"),
            ("PID_FILE", "pid"),
        ];
        let absent = ["CONF_ENV_FILE", "ADVANCED_CONFIG_FILE", "ENABLED_PLUGINS_FILE", "CONFIG_FILES"]
            .map(|it| (it, it));
        let files = files
            .into_iter()
            .chain(absent)
            .map(|(variable, file)| (format!("RABBITMQ_{variable}"), self.file(file)));
        let path = [self.program.with_file_name("").display().to_string(), "/usr/bin:/bin".into()].join(":");
        command
            .envs(files)
            .env("PATH", path)
            .env("RABBITMQ_LOGS", "-")
            .env("RABBITMQ_NODENAME", "test@localhost");
        command
            .env("RABBITMQ_DIST_PORT", peers.number.to_string())
            .env("ERL_EPMD_PORT", names.number.to_string());
        command.env("ERL_EPMD_ADDRESS", "127.0.0.1");
        command.env(
            "ERL_FLAGS",
            "+sbwt none +sbwtdcpu none +sbwtdio none -kernel inet_dist_use_interface {127,0,0,1}",
        );
        command
    }

    fn configure(&self) -> Option<()> {
        let [plain, tls] = [self.ports[0].number, self.ports[1].number];
        let (ca, cert, key) =
            (self.file(tls::CA_FILE), self.file("data/server.crt"), self.file("data/server.key"));
        let (user, password) = Self::LOGIN.split_once(':')?;
        let settings = match self.kind {
            BrokerKind::RabbitMq => {
                // Erlang would start one as a daemon, which outlives the test.
                let mut names = self.command("epmd".into());
                #[expect(clippy::zombie_processes, reason = "the sandbox ends it")]
                names.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("cannot start epmd");
                format!(
                    "listeners.tcp.1 = 127.0.0.1:{plain}\nlisteners.ssl.1 = 127.0.0.1:{tls}\n\
                     ssl_options.cacertfile = {ca}\nssl_options.certfile = {cert}\nssl_options.keyfile = {key}\n\
                     ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n\
                     default_user = {user}\ndefault_pass = {password}\nmax_message_size = 1048576\n"
                )
            }
            BrokerKind::Nats => format!(
                "listen: 127.0.0.1:{plain}\njetstream {{ store_dir: data }}\nallow_non_tls: true\n\
                 authorization {{ user: {user}, password: {password} }}\n\
                 tls {{ ca_file: {ca:?}, cert_file: {cert:?}, key_file: {key:?}, verify: true, timeout: 30 }}\n"
            ),
            BrokerKind::Redis => format!(
                "bind 127.0.0.1\nport {plain}\ntls-port {tls}\ntls-ca-cert-file {ca}\ntls-cert-file {cert}\n\
                 tls-key-file {key}\nappendonly yes\nappendfsync always\nproto-max-bulk-len 1mb\n\
                 user default off ~* +@all\nuser {user} on >{password} ~* +@all\n"
            ),
            BrokerKind::Mqtt => {
                let hasher = programs::client("mosquitto_passwd")?;
                run(self.sandbox.command(hasher).args(["-b", "-c", "passwords", user, password]));
                format!(
                    "password_file passwords\npersistence true\nmax_queued_messages 0\nmax_packet_size 1048576\n\
                     set_tcp_nodelay true\nlistener {plain} 127.0.0.1\nlistener {tls} 127.0.0.1\n\
                     cafile {ca}\ncertfile {cert}\nkeyfile {key}\nrequire_certificate true\n"
                )
            }
            BrokerKind::Kafka | BrokerKind::Aws => String::new(),
        };
        self.sandbox.write("broker.conf", settings);
        Some(())
    }
}
