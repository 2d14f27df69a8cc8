//! librdkafka's mock cluster, on a thread of its own since it cannot leave one.

use std::sync::mpsc;

use rdkafka::mocking::MockCluster;

#[derive(Debug)]
pub(super) struct Kafka {
    pub port: u16,
    orders: mpsc::SyncSender<(bool, mpsc::Sender<()>)>,
}

impl Kafka {
    pub fn start() -> Self {
        let ((orders, ordered), (tell, told)) =
            (mpsc::sync_channel::<(_, mpsc::Sender<()>)>(0), mpsc::channel());
        std::thread::spawn(move || {
            let cluster = MockCluster::new(1).expect("a mock cluster");
            tell.send(cluster.bootstrap_servers()).expect("its starter waits");
            for (up, _done) in ordered {
                if up { cluster.broker_up(1) } else { cluster.broker_down(1) }.expect("the broker obeys");
            }
        });
        let address = told.recv().expect("the cluster starts");
        Self { port: address.rsplit(':').next().and_then(|port| port.parse().ok()).expect("a port"), orders }
    }

    pub fn set_up(&self, up: bool) {
        let (done, waited) = mpsc::channel();
        self.orders.send((up, done)).expect("the cluster runs");
        let _ = waited.recv();
    }
}
