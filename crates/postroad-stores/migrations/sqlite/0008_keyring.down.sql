drop table postroad_erasures;
drop table postroad_subjects;
drop table postroad_keyring;
