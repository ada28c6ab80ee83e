defaults: [/iqn/breakout, override /env: gymnax/asterix]
