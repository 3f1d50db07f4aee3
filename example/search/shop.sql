CREATE DATABASE mall CHARSET utf8mb4;

CREATE TABLE mall.goods (
  id BIGINT PRIMARY KEY,
  merchant_id INT NOT NULL,
  title VARCHAR(200) NOT NULL,
  on_sale TINYINT NOT NULL DEFAULT 1,
  views INT NOT NULL DEFAULT 0,
  KEY (merchant_id)
);
CREATE TABLE mall.price (
  goods_id BIGINT PRIMARY KEY,
  merchant_id INT NOT NULL,
  price DECIMAL(10, 2) NOT NULL
);
CREATE TABLE mall.stock (
  goods_id BIGINT,
  warehouse INT,
  merchant_id INT NOT NULL,
  quantity INT NOT NULL,
  PRIMARY KEY (goods_id, warehouse)
);

INSERT INTO mall.goods (id, merchant_id, title) VALUES (1, 1, 'Green tea'), (2, 2, 'Teapot');
INSERT INTO mall.price VALUES (1, 1, 6.50), (2, 2, 24.00);
INSERT INTO mall.stock VALUES (1, 1, 1, 10), (1, 2, 1, 2), (2, 1, 2, 3);
