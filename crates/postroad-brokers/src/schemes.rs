//! Which transport a URL names.

use std::sync::Arc;

use postroad_core::BoxError;

use crate::Transport;

/// Checks a URL, and connects to nothing. It is to receive from if `listens`.
#[allow(unused_variables, reason = "only some transports ask whether it listens")]
pub fn open(url: &str, listens: bool) -> Result<Arc<dyn Transport>, BoxError> {
    macro_rules! transports {
        ($($feature:literal $schemes:pat => $open:expr;)*) => {
            match url.split_once("://").map_or("", |(scheme, _)| scheme) {
                $(
                    #[cfg(feature = $feature)]
                    $schemes => Ok(Arc::new($open?)),
                    #[cfg(not(feature = $feature))]
                    $schemes => Err(concat!("this build lacks it: turn on the feature `", $feature, "`").into()),
                )*
                _ => Err("expected a URL that begins with amqp, nats, redis, mqtt, kafka, sqs, sns, http, postgres or \
                          sqlite, as in amqp://HOST?queue=NAME".into()),
            }
        };
    }
    transports! {
        "rabbitmq" "amqp" | "amqps" => crate::rabbitmq::RabbitMq::open(url, listens);
        "nats" "nats" | "natss" => crate::nats::Nats::open(url, listens);
        "redis" "redis" | "rediss" => crate::redis::RedisStream::open(url);
        "mqtt" "mqtt" | "mqtts" => crate::mqtt::Mqtt::open(url, listens);
        "kafka" "kafka" | "kafkas" => crate::kafka::Kafka::open(url);
        "aws" "sqs" | "sns" => crate::aws::Aws::open(url, listens);
        "http" "http" | "https" => crate::http::Http::open(url, listens);
    }
}
