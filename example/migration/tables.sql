-- Creates the old table and the 16 new tables. The new tables can also be on another server.
CREATE DATABASE IF NOT EXISTS shop;
USE shop;
CREATE TABLE points (id BIGINT PRIMARY KEY, balance BIGINT NOT NULL);

CREATE DATABASE shop2;
CREATE TABLE shop2.points_0 LIKE points;
CREATE TABLE shop2.points_1 LIKE points;
CREATE TABLE shop2.points_2 LIKE points;
CREATE TABLE shop2.points_3 LIKE points;
CREATE TABLE shop2.points_4 LIKE points;
CREATE TABLE shop2.points_5 LIKE points;
CREATE TABLE shop2.points_6 LIKE points;
CREATE TABLE shop2.points_7 LIKE points;
CREATE TABLE shop2.points_8 LIKE points;
CREATE TABLE shop2.points_9 LIKE points;
CREATE TABLE shop2.points_10 LIKE points;
CREATE TABLE shop2.points_11 LIKE points;
CREATE TABLE shop2.points_12 LIKE points;
CREATE TABLE shop2.points_13 LIKE points;
CREATE TABLE shop2.points_14 LIKE points;
CREATE TABLE shop2.points_15 LIKE points;
