drop table postroad.node_log, postroad.agents, postroad.tokens;
delete from postroad.leases where app is not null;
alter table postroad.leases drop column app;
alter table postroad.nodes drop column joined, drop column vitals, drop column offer, drop column offered;
