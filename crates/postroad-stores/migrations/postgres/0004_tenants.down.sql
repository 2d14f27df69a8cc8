drop table postroad.tenants, postroad.identity, postroad.nudges;
alter table postroad.queues drop column most;
