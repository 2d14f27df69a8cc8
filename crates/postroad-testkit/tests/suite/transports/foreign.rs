//! Clients that are not Postroad's read what it writes, and it reads what they write.

use std::process::Command;

use postroad_testkit::servers::{client, lasting_port, python};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::*;

fn output(command: &mut Command) -> String {
    let output = tokio::task::block_in_place(|| command.output().unwrap());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

pub fn redis_cli(broker: &Broker, words: &[&str]) -> Option<String> {
    let url = format!("redis://{}@127.0.0.1:{}", Broker::LOGIN, broker.port());
    Some(output(Command::new(client("redis-cli")?).args(["--no-auth-warning", "-u", &url]).args(words)))
}

/// Runs Python that has a client `sqs`, and a function that gives a queue's `url`.
pub fn boto(broker: &Broker, code: &str) {
    let script = format!(
        "import boto3, json
sqs = boto3.client('sqs', 'us-east-1', endpoint_url='http://127.0.0.1:{}', aws_access_key_id='id', aws_secret_access_key='key')
def url(name): return sqs.get_queue_url(QueueName=name)['QueueUrl']
{code}",
        broker.port()
    );
    output(Command::new(python().unwrap()).args(["-c", &script]));
}

/// Speaks to NATS by hand, and waits for a line with these words on the subject `answer`.
pub async fn nats(broker: &Broker, lines: impl AsRef<[u8]>, words: &str) -> BufReader<tokio::net::TcpStream> {
    let mut stream =
        BufReader::new(tokio::net::TcpStream::connect(("127.0.0.1", broker.port())).await.unwrap());
    let mut line = String::new();
    stream.read_line(&mut line).await.unwrap();
    let hello = "CONNECT {\"user\":\"app\",\"pass\":\"s3cret\",\"headers\":true}\r\nSUB answer 1\r\n";
    stream.write_all(&[hello.as_bytes(), lines.as_ref()].concat()).await.unwrap();
    line.clear();
    while !line.contains(words) {
        assert!(stream.read_line(&mut line).await.unwrap() > 0, "{line}");
    }
    stream
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn pika_reads_ours_and_writes_one_with_no_id_and_headers_that_are_not_text() {
    let Some((broker, python)) = Broker::shared(BrokerKind::RabbitMq).zip(python()) else { return };
    let (name, far) = (fresh_name(), Far::new());
    let node = relay(broker.url(&name)).await;
    let id = node.bus().send(note("k", 1)).await.unwrap().id.to_string();
    patiently(node.until_idle()).await.unwrap();
    let script = r#"
import datetime, json, pika, sys
channel = pika.BlockingConnection(pika.URLParameters(sys.argv[1])).channel()
_, properties, body = next(channel.consume(sys.argv[2], auto_ack=True))
channel.cancel()
print(json.dumps([properties.message_id, properties.type, properties.delivery_mode, properties.headers["postroad-key"], json.loads(body)]))
channel.confirm_delivery()
headers = {"Größe": b"\xff1", "n": 5, "table": {"a": [True, None]}, "at": datetime.datetime(2026, 1, 1)}
channel.basic_publish("", sys.argv[2], '[null, 2, ""]', pika.BasicProperties(type="note", headers=headers))
"#;
    let url = format!("amqp://{}@127.0.0.1:{}", Broker::LOGIN, broker.port());
    let read: Value = output(Command::new(python).args(["-c", script, &url, &name]).env("PYTHONUTF8", "1"))
        .parse()
        .unwrap();
    assert_eq!(read, json!([id, "note", 2, "k", ["k", 1, ""]]));
    let _far = far.listen(broker.url(&name)).await;
    far.has([2]).await;
    assert_eq!(far.seen()[0].header.as_deref(), Some("\\xff1"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn redis_cli_reads_ours_and_writes_entries_with_and_without_a_body() {
    let Some(broker) = Broker::shared(BrokerKind::Redis) else { return };
    let (name, far) = (fresh_name(), Far::new());
    let node = relay(broker.url(&name)).await;
    node.bus().send(note("k", 1)).await.unwrap();
    patiently(node.until_idle()).await.unwrap();
    let Some(read) = redis_cli(broker, &["XRANGE", &name, "-", "+"]) else { return };
    assert!(read.contains("body\n[\"k\",1,\"\"]\n") && read.contains("postroad-type\nnote\n"), "{read}");
    redis_cli(broker, &["XADD", &name, "*", "postroad-type", "note", "body", r#"[null,2,""]"#]);
    redis_cli(broker, &["XADD", &name, "*", "sensor", "7"]);
    let app = far.app().listen(Listener::new("in", broker.url(&name)).default_type("reading"));
    let listening = app.start("memory://").await.unwrap();
    far.has([1, 2]).await;
    patiently(listening.until_drained()).await.unwrap();
    let waiting = listening
        .bus()
        .store()
        .list(postroad_core::store::Shelf::Queued, &Default::default(), 0, 9)
        .await
        .unwrap();
    assert_eq!(waiting[0].message.payload.as_ref().unwrap().body, br#"{"sensor":"7"}"#);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_nats_message_whose_headers_are_not_text_is_handled() {
    let Some(broker) = Broker::shared(BrokerKind::Nats) else { return };
    let (name, far) = (fresh_name(), Far::new());
    let listening = far.listen(broker.url(&name)).await;
    patiently(listening.until_drained()).await.unwrap();
    let (headers, body) = (b"NATS/1.0\r\npostroad-type: note\r\nodd: \xff\xfe\r\n\r\n", br#"[null,1,""]"#);
    let head = format!("HPUB {name} answer {} {}\r\n", headers.len(), headers.len() + body.len());
    nats(broker, [head.as_bytes(), headers, body, b"\r\n"].concat(), "\"seq\"").await;
    publish(&broker.url(&name).into(), &[raw(None, "k", 2)]).await;
    far.has([1, 2]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn mosquittos_clients_read_ours_and_write_theirs() {
    let clients = client("mosquitto_sub").zip(client("mosquitto_pub"));
    let Some((broker, (subscriber, publisher))) = Broker::shared(BrokerKind::Mqtt).zip(clients) else {
        return;
    };
    let (name, far) = (fresh_name(), Far::new());
    let login = format!("-h 127.0.0.1 -p {} -u app -P s3cret -V 5 -q 1 -t {name}", broker.port());
    let node = relay(broker.url(&name)).await;
    node.bus().send(note("k", 1)).await.unwrap();
    is_held_up(&node, "nobody subscribes").await;
    let read =
        output(Command::new(subscriber).args(login.split(' ')).args(["-C", "1", "-W", "120", "-F", "%p %P"]));
    assert!(read.starts_with(r#"["k",1,""]"#) && read.contains("postroad-type:note"), "{read}");

    let listening = far.listen(broker.url(&name)).await;
    patiently(node.until_idle()).await.unwrap();
    patiently(listening.until_drained()).await.unwrap();
    let message = r#"-m [null,2,""] -D publish user-property postroad-type note"#;
    output(Command::new(publisher).args(login.split(' ')).args(message.split(' ')));
    eventually("it has come", async || far.numbers().contains(&2)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_cloudevents_sdk_reads_both_modes_and_writes_both() {
    let Some(python) = python() else { return };
    // It sends each event that it is posted back, with its number raised.
    let script = r#"
import http.server, sys, urllib.request
from cloudevents.conversion import to_binary, to_structured
from cloudevents.http import CloudEvent, from_http
class Echo(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        event = from_http(dict(self.headers), self.rfile.read(int(self.headers["content-length"])))
        assert (event["type"], event["source"], event["partitionkey"]) == ("note", "/near", "k")
        for write, more in ((to_binary, 10), (to_structured, 20)):
            headers, body = write(CloudEvent({"type": "note", "source": "/py", "datacontenttype": "application/json"}, [None, event.data[1] + more, ""]))
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(urllib.request.Request(sys.argv[2], body, headers))
        self.send_response(204)
        self.end_headers()
    def log_message(self, *_): pass
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Echo).serve_forever()
"#;
    let (far, [theirs, ours]) = (Far::new(), [0; 2].map(|_| lasting_port()));
    let url = |port| format!("http://127.0.0.1:{port}/");
    let listening = far.listen(Endpoint::new(url(ours)).format(Format::cloudevents())).await;
    patiently(listening.until_drained()).await.unwrap();
    let mut server = tokio::process::Command::new(python);
    let _server =
        server.args(["-c", script, &theirs.to_string(), &url(ours)]).kill_on_drop(true).spawn().unwrap();
    for (format, n) in [(Format::cloudevents(), 1), (Format::cloudevents_structured(), 2)] {
        let node = relay(Endpoint::new(url(theirs)).format(format)).await;
        node.bus().send(note("k", n)).await.unwrap();
        patiently(node.until_idle()).await.unwrap();
    }
    far.has([11, 12, 21, 22]).await;
}

/// Has a listener take the note that `write` sends, and returns its header `Größe`.
async fn is_handled(kind: BrokerKind, write: impl AsyncFnOnce(&Broker, &str)) -> Option<String> {
    let (broker, name, far) = (Broker::shared(kind)?, fresh_name(), Far::new());
    let app = far.app().listen(Listener::new("in", broker.url(&name)).default_type("note"));
    let listening = app.start("memory://").await.unwrap();
    patiently(listening.until_drained()).await.unwrap();
    write(broker, &name).await;
    far.has([1]).await;
    Some(far.seen().remove(0).header.unwrap_or_default())
}

/// Kafka's request to store one short record, since its client takes only text for a header's name.
fn produce(topic: &str, key: &[u8], body: &str, headers: [(&[u8], &[u8]); 2]) -> Vec<u8> {
    let short = |bytes: &[u8]| [&[i8::try_from(bytes.len() * 2).unwrap() as u8], bytes].concat();
    let long = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    let headers = headers.map(|(name, value)| [short(name), short(value)].concat()).concat();
    let record = short(&[&[0; 3], &*short(key), &short(body.as_bytes()), &[4], &headers].concat());
    // An epoch, the format, no checksum, offsets and times, no producer, and a count.
    let batch = [&[0, 0, 0, 0, 2][..], &[0; 26], &[255; 14], &[0, 0, 0, 1], &record].concat();
    let partition = [&[0, 0, 0, 1, 0, 0, 0, 0], &*long(&[&[0; 8], &*long(&batch)].concat())].concat();
    // Produce in version 3, from no client and no transaction, to be acknowledged, for one topic.
    let head = [0, 0, 0, 3, 0, 0, 0, 1, 255, 255, 255, 255, 0, 1, 0, 0, 255, 0, 0, 0, 0, 1];
    long(&[&head, &long(topic.as_bytes())[2..], &partition].concat())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn headers_that_are_not_text_are_handled_from_redis_kafka_and_sqs() {
    const BODY: &str = r#"[null,1,""]"#;
    let redis = is_handled(BrokerKind::Redis, async |broker, name| {
        let client =
            redis::Client::open(format!("redis://{}@127.0.0.1:{}", Broker::LOGIN, broker.port())).unwrap();
        let mut add = redis::cmd("XADD");
        add.arg(&[name, "*", "body", BODY, "Größe"]).arg(b"\xff1").arg(b"\xfe").arg("its name is none");
        let patient =
            redis::AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let mut connection = client.get_multiplexed_async_connection_with_config(&patient).await.unwrap();
        add.exec_async(&mut connection).await.unwrap();
    });
    let kafka = is_handled(BrokerKind::Kafka, async |broker, name| {
        let request =
            produce(name, b"\xfe", BODY, [(b"\xfe", b"its name is none"), ("Größe".as_bytes(), b"\xff1")]);
        let mut connection = tokio::net::TcpStream::connect(("127.0.0.1", broker.port())).await.unwrap();
        connection.write_all(&request).await.unwrap();
        connection.read_u32().await.unwrap();
    });
    let sqs = is_handled(BrokerKind::Aws, async |broker, name| {
        let odd = "dict(odd=dict(DataType='Binary', BinaryValue=b'\\xff1'))";
        boto(
            broker,
            &format!(
                "sqs.send_message(QueueUrl=url('{name}'), MessageBody='{BODY}', MessageAttributes={odd})"
            ),
        );
    });
    let (redis, kafka, _) = tokio::join!(redis, kafka, sqs);
    assert!(redis.into_iter().chain(kafka).all(|header| header == "\\xff1"));
}
