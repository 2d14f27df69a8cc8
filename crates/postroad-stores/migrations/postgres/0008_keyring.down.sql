drop table postroad.erasures;
drop table postroad.subjects;
drop table postroad.keyring;
