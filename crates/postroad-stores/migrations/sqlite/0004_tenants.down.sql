drop table postroad_tenants;
drop table postroad_identity;
drop table postroad_nudges;
alter table postroad_queues drop column most;
